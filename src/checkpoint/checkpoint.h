#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/file.h"
#include "checkpoint/format/manifest.h"

namespace farspan {

// Reads any region of any tensor from a checkpoint, whatever layout saved it. Nothing is returned
// that has not matched its checksum. Errors are InputError, and name the file.
class Checkpoint {
 public:
  Checkpoint(fs::path folder, Manifest manifest);
  static Checkpoint open(const fs::path& folder);

  const Manifest& manifest() const { return manifest_; }
  bool has(const std::string& name, StateRole role) const { return pieces_.contains({name, role}); }
  std::map<std::string, Shape> weight_shapes() const;

  // Decodes into flat `values`, reading only the checksummed runs that hold them.
  void read(const std::string& name, StateRole role, const Region& region,
            const at::Tensor& values);

  std::map<std::string, std::string> read_assets() const;

  // Reads everything, one tensor at a time.
  void verify(const std::function<void()>& on_progress = [] {});

 private:
  static std::string read_head(const File& file, const StoredFile& stored);
  File open_file(const std::string& name);

  fs::path folder_;
  Manifest manifest_;
  std::map<std::pair<std::string, StateRole>, std::vector<size_t>> pieces_;
  std::map<std::string, StoredFile> unchecked_;
};

}  // namespace farspan

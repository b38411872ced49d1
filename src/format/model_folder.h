#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "format/safetensors.h"

namespace farspan {

// Writes a Hugging Face folder, one tensor at a time. Until commit() the folder's earlier content
// is untouched, and at no moment does it load as a mixture of old and new weights.
class ModelFolderWriter {
 public:
  static constexpr int64_t kFileBytes = 5'000'000'000;

  // `dtype` is "F32" or "BF16". `assets` are files by name, config.json among them.
  ModelFolderWriter(fs::path folder, const std::map<std::string, Shape>& shapes,
                    const std::string& dtype, const std::map<std::string, std::string>& assets,
                    int64_t file_bytes = kFileBytes);
  ModelFolderWriter(const ModelFolderWriter&) = delete;
  ModelFolderWriter& operator=(const ModelFolderWriter&) = delete;
  ~ModelFolderWriter();

  // `bytes` holds all of the tensor.
  void write(const std::string& name, const void* bytes) const;
  void commit(const std::function<void()>& on_progress = {});

 private:
  void add_file(const std::string& name, std::string_view start);

  fs::path folder_;
  fs::path draft_;
  std::vector<std::string> files_;  // the one that makes the folder loadable is last
  WeightIndex index_;
};

}  // namespace farspan

#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/file.h"

struct z_stream_s;  // NOLINT(readability-identifier-naming): zlib's

namespace farspan {

// A file's content from start to end, unpacked if it is gzip.
class ByteStream {
 public:
  explicit ByteStream(const fs::path& path);

  // Appends `count` bytes, or fewer at the end. Throws InputError for damaged gzip.
  void append_to(std::string& bytes, size_t count);

  const fs::path& path() const { return file_.path(); }
  bool is_packed() const { return inflater_ != nullptr; }
  int64_t bytes_read() const { return offset_; }  // of the file as it is stored

 private:
  size_t read_stored(char* data, size_t count);
  size_t read_packed(char* data, size_t count);

  File file_;
  int64_t size_;
  int64_t offset_ = 0;
  std::shared_ptr<z_stream_s> inflater_;
  std::string packed_;
  bool in_member_ = false;
};

}  // namespace farspan

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/file.h"
#include "data/byte_stream.h"

namespace farspan {

// Throws the InputError for a fault in a data file. Lines count from 1.
[[noreturn]] void refuse_line(const fs::path& file, int64_t line, const std::string& fault);

// Reads a file in UTF-8, UTF-16 or UTF-32, gzipped or not, as UTF-8 with no byte-order mark and
// with LF for CRLF and CR. Anything that is not such text is an InputError.
class TextReader {
 public:
  struct Encoding {
    int width = 1;  // bytes of a code unit
    bool big_endian = false;
  };

  explicit TextReader(const fs::path& path);

  // The next block of whole characters, valid until the next call. Empty at the end.
  std::string_view next();

  int64_t bytes_read() const { return stream_.bytes_read(); }

 private:
  void read_block();
  [[noreturn]] void refuse_bytes() const;

  ByteStream stream_;
  bool at_end_ = false;
  int64_t line_ = 1;
  Encoding encoding_;
  bool guessed_ = false;  // UTF-16 or UTF-32 with no mark
  bool after_return_ = false;
  std::string bytes_;  // read, and not yet decoded
  std::string text_;
};

}  // namespace farspan

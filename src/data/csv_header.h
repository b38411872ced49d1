#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "data/fields.h"

namespace farspan {

// The line that names a table's columns, and what it shows of how the table was written.
struct CsvHeader {
  std::string text;
  int64_t line = 0;
  size_t end = 0;  // in the file's text, past the line's end
  char delimiter = ',';
  bool spaced = false;  // a space follows each delimiter
  std::vector<std::string> names;
};

// The first line of `head` that, at some delimiter, names the fields of a row. Lines above it are a
// title. Throws InputError if there is none.
CsvHeader find_csv_header(std::string_view head, const FieldNames& names, const fs::path& file);

}  // namespace farspan

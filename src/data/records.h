#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "base/file.h"

namespace farspan {

constexpr size_t kRecordByteLimit = 64'000'000;

// The text of one JSON object, and the line where it starts. In Parquet, its row.
struct Record {
  std::string text;
  int64_t line = 0;
};

// Finds the objects of a JSON file, which follow one another (JSONL) or form one array. It matches
// their braces; what lies between those is left to a parser.
class RecordSplitter {
 public:
  RecordSplitter(fs::path file, std::function<void(const Record&)> visit);

  void push(std::string_view text);  // whole characters
  void finish() const;

 private:
  enum class Place : uint8_t { kStart, kLines, kArrayStart, kAfterItem, kAfterComma, kAfterArray };

  void take_between(char letter);
  void take_inside(char letter);

  fs::path file_;
  std::function<void(const Record&)> visit_;
  int64_t line_ = 1;
  Place place_ = Place::kStart;
  Record record_;
  int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

}  // namespace farspan

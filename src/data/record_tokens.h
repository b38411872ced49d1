#pragma once

#include <cstdint>
#include <vector>

#include "base/file.h"
#include "data/records.h"

namespace farspan {

// A record's tokens, neither shifted nor truncated.
struct RecordTokens {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;  // one for each id, or none if the ids are their own labels
};

// Throws InputError, naming `file` and the record's line, unless the record is a valid row.
RecordTokens tokenize_record(const Record& record, const fs::path& file, int64_t vocabulary);

}  // namespace farspan

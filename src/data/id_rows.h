#pragma once

#include <cstdint>

#include "data/record_tokens.h"
#include "data/row_json.h"

namespace farspan {

// The tokens of a row of input_ids, without its padding. Throws RowFault.
RecordTokens read_id_row(RowFields& row, int64_t vocabulary);

}  // namespace farspan

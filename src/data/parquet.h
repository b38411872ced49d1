#pragma once

#include <cstdint>
#include <functional>

#include "data/fields.h"
#include "data/libraries.h"
#include "data/records.h"

namespace farspan {

// Visits each row, reading only the columns that matter. `report` gets the share of the file's
// bytes that is done.
void read_parquet(const fs::path& file, const FieldNames& names, const Libraries& libraries,
                  const std::function<void(const Record&)>& visit,
                  const std::function<void(int64_t)>& report);

}  // namespace farspan

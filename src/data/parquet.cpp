#include "data/parquet.h"

#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace farspan {
namespace {

// The library's faults do not name the file.
template <typename Step>
auto reading(const fs::path& file, const Step& step) {
  try {
    return step();
  } catch (const InputError& error) {
    throw InputError("{}: {}", file.string(), error.what());
  }
}

}  // namespace

void read_parquet(const fs::path& file, const FieldNames& names, const Libraries& libraries,
                  const std::function<void(const Record&)>& visit,
                  const std::function<void(int64_t)>& report) {
  if (!libraries.open_parquet) {
    throw InputError(
        "{} is a Parquet file, which this program cannot read without Python; use the farspan "
        "command, or convert it to JSONL",
        file.string());
  }
  const ParquetFile table = reading(file, [&] { return libraries.open_parquet(file); });
  if (table.rows == 0) throw InputError("{} is empty: its table has no rows", file.string());
  if (names.forms_of(table.columns).empty()) {
    throw InputError("{} {}", file.string(), names.describe_lack(table.columns));
  }
  Texts columns = table.columns;
  std::erase_if(columns, [&](const std::string& name) { return !names.matters(name); });
  reading(file, [&] { table.select(columns); });

  const double bytes_a_row = static_cast<double>(File::open(file).size()) / table.rows;
  Record record;
  for (Texts rows = reading(file, table.next); !rows.empty(); rows = reading(file, table.next)) {
    for (std::string& row : rows) {
      record = {std::move(row), record.line + 1};
      if (record.text.size() > kRecordByteLimit) {
        throw InputError("{}, row {}: the row is over the limit of {}; split it", file.string(),
                         record.line, show_bytes(kRecordByteLimit));
      }
      visit(record);
    }
    report(static_cast<int64_t>(bytes_a_row * record.line));
  }
}

}  // namespace farspan

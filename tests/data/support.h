#pragma once

#include <string>
#include <vector>

#include "data/dataset.h"
#include "format/support.h"

namespace farspan {

using Tokens = std::vector<int32_t>;
using Rows = std::vector<std::pair<Tokens, Tokens>>;  // inputs and targets

inline Rows rows_of(const Dataset& dataset) {
  Rows rows;
  for (int64_t i = 0; i < dataset.size(); ++i) {
    Row row = dataset.row(i);
    rows.emplace_back(std::move(row.inputs), std::move(row.targets));
  }
  return rows;
}

// The tokens of a text file.
inline Tokens stream_of(const Dataset& dataset) {
  Tokens stream = {dataset.row(0).inputs.at(0)};
  for (const auto& [inputs, targets] : rows_of(dataset)) {
    stream.insert(stream.end(), targets.begin(), targets.end());
  }
  return stream;
}

inline Tokens bytes_of(std::string_view text) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  return {bytes, bytes + text.size()};
}

inline std::string repeated(std::string_view text, size_t times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

class DataTest : public FolderTest {
 protected:
  DataSource source(const std::string& name, std::string_view content,
                    int64_t sequence_length = 1000) const {
    return {{write(name, content)}, sequence_length, 256, std::nullopt, folder_ / "cache"};
  }
  std::string refusal(const std::string& name, std::string_view content) const {
    return refusal_of([&] { return Dataset(source(name, content)); });
  }
};

}  // namespace farspan

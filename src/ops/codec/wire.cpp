#include "ops/codec/wire.h"

#include <array>

#include "base/error.h"
#include "ops/codec/scalar.h"

namespace farspan {
namespace {

struct WireFormat {
  std::string_view name;
  int64_t value_bytes;
  int64_t block_bytes;
};

// Indexed by Wire.
constexpr std::array<WireFormat, 5> kWireFormats = {{
    {"exact", 4, 0},
    {"bf16", 2, 0},
    {"fp8", 1, scalar::kScaleBytes},
    {"int8", 1, scalar::kScaleBytes},
    {"int4", 0, scalar::kScaleBytes + kBlockValues / 2},
}};

const WireFormat& format_of(Wire wire) {
  return kWireFormats.at(static_cast<size_t>(wire));
}

int64_t block_count(int64_t count) {
  return (count + kBlockValues - 1) / kBlockValues;
}

}  // namespace

std::string_view wire_name(Wire wire) {
  return format_of(wire).name;
}

Wire parse_wire(std::string_view name) {
  for (size_t i = 0; i < kWireFormats.size(); ++i) {
    if (kWireFormats[i].name == name) return static_cast<Wire>(i);
  }
  throw InputError("'{}' is not a wire format; choose exact, bf16, fp8, int8 or int4", name);
}

int64_t encoded_bytes(Wire wire, int64_t count) {
  const WireFormat& format = format_of(wire);
  return (count * format.value_bytes) + (block_count(count) * format.block_bytes);
}

}  // namespace farspan

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace farspan {

// How fp32 values travel.
enum class Wire : uint8_t { kExact, kBf16, kFp8, kInt8 };

std::string_view wire_name(Wire wire);   // "exact", "bf16", "fp8", "int8"
Wire parse_wire(std::string_view name);  // InputError for any other

// fp8 and int8 have one scale for each run of this many values, counted from the first.
constexpr int64_t kBlockValues = 128;

int64_t encoded_bytes(Wire wire, int64_t count);

// `bytes` has encoded_bytes(wire, values.size()) bytes and needs no alignment.
void encode(Wire wire, std::span<const float> values, std::byte* bytes);
void decode(Wire wire, const std::byte* bytes, std::span<float> values);
void decode_add(Wire wire, const std::byte* bytes, std::span<float> sums);

// The relative error of a wire is sqrt(error / signal).
struct SquaredError {
  double error = 0;
  double signal = 0;
};

// Compares `values` with their encoding, on a fixed sample of the blocks.
// Blocks that hold a NaN or an infinity are left out.
SquaredError sample_error(Wire wire, std::span<const float> values, const std::byte* bytes);

}  // namespace farspan

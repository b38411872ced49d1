#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace farspan {

// How fp32 values travel. With `peak` the largest magnitude in its block, a value x comes back
//   bf16  within |x| / 2^8,
//   fp8   within |x| / 2^4, or peak / 458752 if that is more,
//   int8  within peak / 254,
// give or take fp32's own rounding (bf16's step stops shrinking at 2^-133). Zeros stay zero and
// finite values stay finite. In fp8 and int8 the peak comes back exactly, and a NaN or an infinity
// turns its whole block into NaN.
enum class Wire : uint8_t { kExact, kBf16, kFp8, kInt8 };

std::string_view wire_name(Wire wire);   // "exact", "bf16", "fp8", "int8"
Wire parse_wire(std::string_view name);  // InputError for any other

// fp8 and int8 have one scale for each run of this many values, counted from the first.
constexpr int64_t kBlockValues = 128;

int64_t encoded_bytes(Wire wire, int64_t count);

// `bytes` has encoded_bytes(wire, values.size()) bytes and needs no alignment. Any run of values
// that starts on a block can be coded alone: its bytes start at encoded_bytes(wire, first).
// Every processor writes the same bytes and decodes those to the same floats, NaN payloads aside.
void encode(Wire wire, std::span<const float> values, std::byte* bytes);
void decode(Wire wire, const std::byte* bytes, std::span<float> values);
void decode_add(Wire wire, const std::byte* bytes, std::span<float> sums);

// The relative error of a wire is sqrt(error / signal).
struct SquaredError {
  double error = 0;
  double signal = 0;
};

// Compares `values` with their encoding, on up to 64 evenly spaced blocks.
// Blocks that hold a NaN or an infinity are left out.
SquaredError sample_error(Wire wire, std::span<const float> values, const std::byte* bytes);

}  // namespace farspan

#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace farspan {

// XXH3, 64 bits. Checkpoints store these values, so the function can never change.
uint64_t hash_bytes(const void* data, size_t size, uint64_t seed = 0);

inline uint64_t hash_text(std::string_view text, uint64_t seed = 0) {
  return hash_bytes(text.data(), text.size(), seed);
}

constexpr uint64_t kMixStep = 0x9e3779b97f4a7c15ULL;
constexpr uint64_t kMixFirst = 0xbf58476d1ce4e5b9ULL;
constexpr uint64_t kMixSecond = 0x94d049bb133111ebULL;

// Derives the key of a random stream from its parent's key and an index (SplitMix64's finaliser).
constexpr uint64_t mix(uint64_t key, uint64_t index) {
  uint64_t bits = key + kMixStep * (index + 1);
  bits = (bits ^ (bits >> 30)) * kMixFirst;
  bits = (bits ^ (bits >> 27)) * kMixSecond;
  return bits ^ (bits >> 31);
}

// Sixteen lower-case hexadecimal digits.
std::string to_hex(uint64_t hash);

}  // namespace farspan

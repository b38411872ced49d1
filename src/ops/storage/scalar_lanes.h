#pragma once

#include <cmath>
#include <type_traits>

#include "ops/codec/scalar.h"
#include "ops/storage/arrays.h"

// The forms of ops/storage/blocks-inl.h that take one value at a time: the plain twin, and CUDA's.
namespace farspan::storage::one_by_one {

using scalar::from_bits;
using scalar::to_bits;

template <int Bits>
FARSPAN_HOST_DEVICE uint32_t shift_left(uint32_t word) {
  return word << Bits;
}

template <int Bits>
FARSPAN_HOST_DEVICE uint32_t shift_right(uint32_t word) {
  return word >> Bits;
}

// These two are only for words below 2^31.
FARSPAN_HOST_DEVICE inline uint32_t smaller(uint32_t first, uint32_t second) {
  return first < second ? first : second;
}

FARSPAN_HOST_DEVICE inline uint32_t larger(uint32_t first, uint32_t second) {
  return first < second ? second : first;
}

// The word is in two's complement.
FARSPAN_HOST_DEVICE inline float to_floats(uint32_t word) {
  return static_cast<float>(static_cast<int32_t>(word));
}

FARSPAN_HOST_DEVICE inline uint32_t truncated(float value) {
  return static_cast<uint32_t>(static_cast<int32_t>(value));
}

FARSPAN_HOST_DEVICE inline float magnitude(float value) {
  return from_bits(scalar::magnitude_bits(value));
}

FARSPAN_HOST_DEVICE inline float square_root(float value) {
  return sqrtf(value);
}

FARSPAN_HOST_DEVICE inline float nf4_levels(uint32_t code) {
  return nf4_table()[code];
}

// `Threads` threads share a block, and take its values in turn. `Warp` is as in ops/codec/warp.h.
template <int Threads, typename Warp>
struct ScalarLanes {
  using Floats = float;
  using Words = uint32_t;
  static constexpr int kSteps = kBlockValues / Threads;

  Warp& warp;
  int64_t left;  // the values from the start of the block to the end of the array

  FARSPAN_HOST_DEVICE static float floats(float value) { return value; }
  FARSPAN_HOST_DEVICE static uint32_t words(uint32_t word) { return word; }
  FARSPAN_HOST_DEVICE static uint32_t indices(int place) { return place; }
  FARSPAN_HOST_DEVICE int place(int step) const { return step * Threads + warp.lane; }
  FARSPAN_HOST_DEVICE bool writes_scale() const { return warp.lane == 0; }

  template <typename Item>
  FARSPAN_HOST_DEVICE uint32_t load(const Item* array, int place) const {
    if (place >= left) return 0;
    if constexpr (std::is_same_v<Item, float>) {
      return to_bits(array[place]);
    } else {
      return static_cast<uint32_t>(int32_t{array[place]});
    }
  }

  template <typename Item>
  FARSPAN_HOST_DEVICE void store(uint32_t word, Item* array, int place) const {
    if (place >= left) return;
    if constexpr (std::is_same_v<Item, float>) {
      array[place] = from_bits(word);
    } else {
      array[place] = static_cast<Item>(word);
    }
  }

  FARSPAN_HOST_DEVICE uint32_t largest(uint32_t word) const {
    for (int distance = 1; distance < Threads; distance *= 2)
      word = larger(word, warp.shuffle_xor(word, distance));
    return word;
  }
};

#define FARSPAN_BLOCK_FUNCTION FARSPAN_HOST_DEVICE inline
#define FARSPAN_UNROLL
#include "ops/storage/blocks-inl.h"
#undef FARSPAN_UNROLL
#undef FARSPAN_BLOCK_FUNCTION

// The body of a CUDA kernel, as those of ops/cuda/rows.h are: a warp takes one block.
template <typename Task, int Threads = 32>
struct BlockBody {
  Task task;

  template <typename Warp>
  FARSPAN_HOST_DEVICE void operator()(Warp& warp, int64_t block) const {
    run_block(ScalarLanes<Threads, Warp>{warp, task.count - block * kBlockValues}, task, block);
  }
};

}  // namespace farspan::storage::one_by_one

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/codec/scalar.h"
#include "ops/cpu/targets.h"
#include "ops/storage/storage.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/storage/simd.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace farspan::storage::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

template <typename Task>
void run_blocks(const Task& task, int64_t first, int64_t end) {
  plain::run(task, first, end);
}

#else

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, kNf4Levels> kFloats;
constexpr hn::RebindToUnsigned<decltype(kFloats)> kWords;
constexpr hn::RebindToSigned<decltype(kFloats)> kInts;
constexpr int kWidth = hn::MaxLanes(kFloats);
using FloatVector = hn::Vec<decltype(kFloats)>;
using WordVector = hn::Vec<decltype(kWords)>;

// ops/storage/scalar_lanes.h has the same for single values.

HWY_INLINE WordVector to_bits(FloatVector values) {
  return hn::BitCast(kWords, values);
}

HWY_INLINE FloatVector from_bits(WordVector words) {
  return hn::BitCast(kFloats, words);
}

template <int Bits>
HWY_INLINE WordVector shift_left(WordVector words) {
  return hn::ShiftLeft<Bits>(words);
}

template <int Bits>
HWY_INLINE WordVector shift_right(WordVector words) {
  return hn::ShiftRight<Bits>(words);
}

HWY_INLINE WordVector smaller(WordVector first, WordVector second) {
  return hn::Min(first, second);
}

HWY_INLINE WordVector larger(WordVector first, WordVector second) {
  return hn::Max(first, second);
}

HWY_INLINE FloatVector to_floats(WordVector words) {
  return hn::ConvertTo(kFloats, hn::BitCast(kInts, words));
}

HWY_INLINE WordVector truncated(FloatVector values) {
  return hn::BitCast(kWords, hn::ConvertTo(kInts, values));
}

HWY_INLINE FloatVector magnitude(FloatVector values) {
  return hn::Abs(values);
}

HWY_INLINE FloatVector square_root(FloatVector values) {
  return hn::Sqrt(values);
}

// A gather is several times slower than shuffling the levels, a vector of them at a time.
HWY_INLINE FloatVector nf4_levels(WordVector words) {
  const auto codes = hn::BitCast(kInts, words);
  const auto places = hn::IndicesFromVec(kFloats, codes & hn::Set(kInts, kWidth - 1));
  FloatVector levels = hn::Zero(kFloats);
#pragma GCC unroll 4
  for (int first = 0; first < kNf4Levels; first += kWidth) {
    const FloatVector found = hn::TableLookupLanes(hn::LoadU(kFloats, nf4_table() + first), places);
    const auto is_here = hn::RebindMask(kFloats, codes > hn::Set(kInts, first - 1));
    levels = first == 0 ? found : hn::IfThenElse(is_here, found, levels);
  }
  return levels;
}

// For whole blocks only.
struct VectorLanes {
  using Floats = FloatVector;
  using Words = WordVector;
  static constexpr int kSteps = kBlockValues / kWidth;

  static HWY_INLINE Floats floats(float value) { return hn::Set(kFloats, value); }
  static HWY_INLINE Words words(uint32_t word) { return hn::Set(kWords, word); }
  static HWY_INLINE Words indices(int place) { return hn::Iota(kWords, 0) + words(place); }
  static constexpr int place(int step) { return step * kWidth; }
  static constexpr bool writes_scale() { return true; }

  template <typename Item>
  static HWY_INLINE Words load(const Item* array, int place) {
    const auto items = hn::LoadU(hn::Rebind<Item, decltype(kFloats)>(), array + place);
    if constexpr (std::is_same_v<Item, float>) {
      return to_bits(items);
    } else {
      return hn::BitCast(kWords, hn::PromoteTo(kInts, items));
    }
  }

  template <typename Item>
  static HWY_INLINE void store(Words values, Item* array, int place) {
    const hn::Rebind<Item, decltype(kFloats)> items;
    if constexpr (std::is_same_v<Item, float>) {
      hn::StoreU(from_bits(values), items, array + place);
    } else {
      hn::StoreU(hn::DemoteTo(items, hn::BitCast(kInts, values)), items, array + place);
    }
  }

  static HWY_INLINE uint32_t largest(Words values) {
    return hn::GetLane(hn::MaxOfLanes(kWords, values));
  }
};

// Unrolled loops keep a block in registers.
#define FARSPAN_BLOCK_FUNCTION HWY_INLINE
#define FARSPAN_UNROLL _Pragma("GCC unroll 8")
#include "ops/storage/blocks-inl.h"
#undef FARSPAN_UNROLL
#undef FARSPAN_BLOCK_FUNCTION

// The task is a copy, so that no store can seem to change it.
template <typename Task>
void run_blocks(Task task, int64_t first, int64_t end) {
  for (int64_t block = first; block < end; ++block) run_block(VectorLanes(), task, block);
}

#endif

void decode(const Decoding& task, int64_t first, int64_t end) {
  run_blocks(task, first, end);
}

void encode(const Encoding& task, int64_t first, int64_t end) {
  run_blocks(task, first, end);
}

void update(const Update& task, int64_t first, int64_t end) {
  run_blocks(task, first, end);
}

}  // namespace
}  // namespace farspan::storage::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace farspan::storage {
namespace {

HWY_EXPORT(decode);
HWY_EXPORT(encode);
HWY_EXPORT(update);

// The plain twin takes a partial last block.
template <typename Task>
void run_with(void (*kernel)(const Task&, int64_t, int64_t), const Task& task, int64_t first,
              int64_t end) {
  const int64_t whole = std::clamp(task.count / kBlockValues, first, end);
  kernel(task, first, whole);
  plain::run(task, whole, end);
}

}  // namespace

void run(const Decoding& task, int64_t first, int64_t end) {
  run_with(HWY_DYNAMIC_DISPATCH(decode), task, first, end);
}

void run(const Encoding& task, int64_t first, int64_t end) {
  run_with(HWY_DYNAMIC_DISPATCH(encode), task, first, end);
}

void run(const Update& task, int64_t first, int64_t end) {
  run_with(HWY_DYNAMIC_DISPATCH(update), task, first, end);
}

}  // namespace farspan::storage
#endif

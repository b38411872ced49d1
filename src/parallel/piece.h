#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace farspan {

using Shape = std::vector<int64_t>;
using TensorShapes = std::map<std::string, Shape>;  // by name

int64_t numel(const Shape& shape);

// A part of a global tensor: a box in it (the tensor-parallel shard), and the range [begin, end) of
// that box flattened in row-major order (the ZeRO shard).
struct Region {
  Shape shape;   // of the global tensor
  Shape corner;  // the box's offsets
  Shape extent;  // the box's sizes
  int64_t begin = 0;
  int64_t end = 0;

  static Region whole(Shape shape);
  // Indices [start, start + length) of one dimension, and all of the others.
  static Region slice(Shape shape, int dimension, int64_t start, int64_t length);

  int64_t count() const { return end - begin; }
  // `length` of its values, after the first `skipped`.
  Region part(int64_t skipped, int64_t length) const {
    return {shape, corner, extent, begin + skipped, begin + skipped + length};
  }
  bool operator==(const Region&) const = default;
};

// A range of values that is contiguous in both regions. Offsets count from each region's `begin`.
struct SharedRun {
  int64_t in_first;
  int64_t in_second;
  int64_t count;
};

// Visits the intersection of two regions of one tensor, in order.
void for_each_shared_run(const Region& first, const Region& second,
                         const std::function<void(const SharedRun&)>& visit);

// Ranks [first, first + count) of a group.
struct RankSpan {
  int first = 0;
  int count = 1;
};

// Locates a rank's local values in the model's global tensors. Initialization, loading, weight
// decay, clipping, checkpoints and export use this record, and nothing else about the layout.
struct Piece {
  std::string name;  // of the global tensor, as in the Hugging Face folder
  Region region;
  // The ranks of the tensor-parallel group that hold this same box. They sum its gradient, and the
  // first of them owns it.
  RankSpan tp_replicas;
};

// even_part() gives part `index` of `total` items, split as torch.tensor_split does: longer first.
struct Interval {
  int64_t start;
  int64_t length;
};
Interval even_part(int64_t total, int64_t parts, int64_t index);

// What a piece's values are: the weight, Adam's exp_avg or exp_avg_sq for it, or the copy of it
// that follows its quantized changes; see Note [Weight changes].
enum class StateRole : uint8_t { kWeight, kFirstMoment, kSecondMoment, kWeightCopy };

}  // namespace farspan

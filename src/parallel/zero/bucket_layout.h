#pragma once

#include <array>
#include <string>
#include <vector>

#include "comm/worker.h"
#include "parallel/mesh/mesh.h"
#include "parallel/zero/storage_policy.h"

namespace farspan {

// Hands a task to the communication worker.
using Submit = std::function<Work(std::string operation, std::function<void()> task)>;

// Where a bucket's values lie, in its two flat segments and among the ranks.
struct BucketLayout {
  // A parameter, from `offset` in its segment.
  struct Slot {
    Parameter* parameter;
    Segment segment;
    int64_t offset;
  };

  // A piece. `first` is where the values that this rank has of it start in the segment's shard.
  struct Part {
    Piece piece;  // with its range cut down to those values
    size_t slot;
    Segment segment;
    int64_t offset;
    int64_t first;

    int64_t count() const { return piece.region.count(); }
  };

  // The parameters are of one BucketKind.
  BucketLayout(std::string bucket_name, const std::vector<Parameter*>& parameters,
               const ZeroSpec& spec, const Mesh& mesh);

  // The ranks that each sum a part of the gradient first.
  const Group& scatter_group() const { return splits_all_reduce ? replicate_group : shard_group; }
  int64_t shard_count(Segment segment) const { return counts[segment] / shard_group.size(); }
  // Of a whole segment.
  at::Tensor view(const at::Tensor& whole, size_t slot) const;
  at::Tensor zeros(int64_t count, at::ScalarType dtype = at::kFloat) const;

  std::string name;
  c10::Device device;
  StoragePolicy policy;
  Group shard_group;
  Group replicate_group;
  bool splits_all_reduce;  // see Note [Split all-reduce]
  std::vector<Slot> slots;
  std::vector<Part> parts;
  std::array<int64_t, 2> counts{};  // by segment; with padding, so that shards are equal
};

// This rank's equal part of a flat tensor.
at::Tensor part_of(const Group& group, const at::Tensor& whole);

// Vectors travel exactly, in the same message as the matrices.
CodecSpec codec_for(Segment segment, const CodecSpec& chosen);

// An undefined tensor has none.
int64_t bytes_of(const at::Tensor& tensor);

}  // namespace farspan

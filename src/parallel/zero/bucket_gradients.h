#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "parallel/zero/bucket_layout.h"
#include "parallel/zero/shard_transfers.h"
#include "parallel/zero/slice.h"

namespace farspan {

// A bucket's gradients, from the fp32 sums that backward adds to, through their reduction, to the
// shard that the optimizer reads. The gradient is reduce-scattered over the shard group and then
// all-reduced over the replicate group, so DDP, ZeRO 1 to 3 and HSDP differ only in those groups
// and in the StoragePolicy.
//
// Note [Split all-reduce]: an all-reduce that ends with backward leaves the link idle all through
// forward. So where replicas shard nothing, a bucket may only reduce-scatter in backward. That
// gives each its Slice::counted, which is enough for the norm, and the all-gather overlaps with the
// next forward.
class BucketGradients {
 public:
  // `layout` must outlive this. A frozen bucket has no gradients, and is never reduced.
  BucketGradients(const BucketLayout& layout, CodecSpec codec);

  // Sets the `gradient`, `uses` and `counted` of the slice of that part of the layout.
  void describe(size_t part, Slice& slice) const;

  // The fp32 sum to which backward adds a parameter's gradient.
  at::Tensor sum_of(size_t slot);
  void set_source(int source) { source_ = source; }

  // Starts to reduce what backward has added, if the policy does so now. `last` is of the step.
  void start_reduce(const Submit& submit, bool last);
  // Starts the second half of a split all-reduce, if this bucket has one.
  void start_gather(const Submit& submit);
  const Work& reduction() const { return reduce_; }
  bool are_reducing() const { return !reduce_.done(); }
  void await();
  void clear();

  // A parameter to which this rank's own backward gave a NaN or an infinity in this step.
  std::optional<std::string> find_non_finite() const;

  int64_t whole_bytes() const;
  int64_t persistent_bytes() const;
  int64_t transient_bytes() const;

 private:
  // Both are fp32.
  struct Sums {
    at::Tensor whole;  // this rank's own
    at::Tensor shard;  // the reductions so far, if there is one for every backward
  };

  bool is_alone() const { return policy_.shards == 1 && layout_.replicate_group.size() == 1; }
  // These two make their tensor if there is none.
  const at::Tensor& whole_sum(Segment segment);
  at::Tensor shard_sum(Segment segment);
  // Hands the sums to a reduction, and lets go of those that do not outlast it.
  ShardedBuffers take_sums(bool last);
  // Returns a task that rounds the step's finished sums into `stored_`.
  std::function<void()> storing(const ShardedBuffers& sums) const;
  void probe_for_non_finite();

  const BucketLayout& layout_;
  const StoragePolicy& policy_;
  CodecSpec codec_;
  std::array<Sums, 2> segments_;
  // By part: views of the sums, or else what Note [Compact gradients] keeps of them.
  std::vector<StoredValues> stored_;

  int source_ = 0;
  std::vector<std::optional<int>> first_sources_;            // by slot, in this step
  std::map<std::pair<size_t, int>, at::Tensor> other_sums_;  // by slot and source

  Work reduce_;
  bool reduced_for_step_ = false;  // the step's last reduction has been launched
  at::Tensor local_uses_;          // by slot, since the last reduction; on the CPU
  at::Tensor uses_;                // by slot, over the job
  at::Tensor finite_probes_;       // by slot: the sum of this rank's own gradient
};

}  // namespace farspan

#include "parallel/zero/bucket_gradients.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace farspan {
namespace {

// Such a piece can share a quantization block with one that differs between tensor-parallel ranks.
bool has_fused_tp_replica(const BucketLayout::Slot& slot) {
  const std::vector<Piece>& pieces = slot.parameter->pieces();
  return pieces.size() > 1 && std::ranges::any_of(pieces, [](const Piece& piece) {
           return piece.tp_replicas.count > 1;
         });
}

}  // namespace

BucketGradients::BucketGradients(const BucketLayout& layout, CodecSpec codec)
    : layout_(layout),
      policy_(layout.policy),
      codec_(std::move(codec)),
      first_sources_(layout.slots.size()),
      local_uses_(at::zeros({std::ssize(layout.slots)}, at::kFloat)),
      uses_(layout.zeros(std::ssize(layout.slots))),
      finite_probes_(layout.zeros(std::ssize(layout.slots))) {
  if (!policy_.trainable) return;
  for (const BucketLayout::Part& part : layout.parts) {
    stored_.push_back(policy_.has_compact_state()
                          ? StoredValues::zeros(policy_.gradient_format(part.segment, part.piece),
                                                part.count(), uses_.options())
                          : shard_sum(part.segment).narrow(0, part.first, part.count()));
  }
}

const at::Tensor& BucketGradients::whole_sum(Segment segment) {
  at::Tensor& whole = segments_[segment].whole;
  if (!whole.defined()) whole = layout_.zeros(layout_.counts[segment]);
  return whole;
}

at::Tensor BucketGradients::shard_sum(Segment segment) {
  if (!policy_.reduces_every_backward) return part_of(layout_.shard_group, whole_sum(segment));
  at::Tensor& shard = segments_[segment].shard;
  if (!shard.defined()) shard = layout_.zeros(layout_.shard_count(segment));
  return shard;
}

void BucketGradients::describe(size_t part, Slice& slice) const {
  const BucketLayout::Part& place = layout_.parts[part];
  slice.uses = uses_[static_cast<int64_t>(place.slot)];
  if (!policy_.trainable) return;
  slice.gradient = stored_[part];
  const Group& replicas = layout_.replicate_group;
  const Interval own =
      even_part(layout_.shard_count(place.segment), replicas.size(), replicas.rank());
  const auto in_slice = [&](int64_t index) {
    return std::clamp<int64_t>(index - place.first, 0, place.count());
  };
  slice.counted = {in_slice(own.start), in_slice(own.start + own.length) - in_slice(own.start)};
}

at::Tensor BucketGradients::sum_of(size_t slot) {
  if (reduced_for_step_)
    throw Error("{} got a gradient after the step's last backward had sent it", layout_.name);
  local_uses_.data_ptr<float>()[slot] = 1;
  at::Tensor sum = layout_.view(whole_sum(layout_.slots[slot].segment), slot);
  std::optional<int>& first_source = first_sources_[slot];
  if (!first_source) first_source = source_;
  if (first_source == source_) return sum;
  at::Tensor& other = other_sums_[{slot, source_}];
  if (!other.defined()) other = sum.new_zeros(sum.sizes());
  return other;
}

// After the reduction nobody can tell which rank's gradient was not finite.
void BucketGradients::probe_for_non_finite() {
  for (size_t slot = 0; slot < layout_.slots.size(); ++slot) {
    if (local_uses_.data_ptr<float>()[slot] == 0) continue;
    const at::Tensor local = layout_.view(whole_sum(layout_.slots[slot].segment), slot);
    finite_probes_[static_cast<int64_t>(slot)].add_(local.sum());
  }
}

ShardedBuffers BucketGradients::take_sums(bool last) {
  ShardedBuffers buffers;
  for (const Segment segment : kSegments) {
    const at::Tensor whole = whole_sum(segment);
    buffers.push_back(
        {whole,
         layout_.splits_all_reduce ? part_of(layout_.replicate_group, whole) : shard_sum(segment),
         codec_for(segment, codec_)});
    if (!policy_.keeps_whole_gradient) segments_[segment].whole.reset();
    if (last && policy_.has_compact_state()) segments_[segment].shard.reset();
  }
  return buffers;
}

std::function<void()> BucketGradients::storing(const ShardedBuffers& sums) const {
  Tensors finished;
  for (const BucketLayout::Part& part : layout_.parts)
    finished.push_back(sums[part.segment].shard.narrow(0, part.first, part.count()));
  return [finished, stored = stored_] {
    for (size_t i = 0; i < stored.size(); ++i) {
      if (stored[i].count() == 0) continue;
      record_stream(finished[i]);
      stored[i].assign(finished[i]);
    }
  };
}

void BucketGradients::start_reduce(const Submit& submit, bool last) {
  if (!policy_.reduces_every_backward && !last) return;
  reduced_for_step_ = last;
  for (const auto& [key, sum] : std::exchange(other_sums_, {}))
    layout_.view(whole_sum(layout_.slots[key.first].segment), key.first).add_(sum);
  if (!is_alone()) probe_for_non_finite();
  ShardedBuffers buffers = take_sums(last);
  std::function<void()> store = last && policy_.has_compact_state() ? storing(buffers) : nullptr;
  if (is_alone()) {
    uses_.copy_(upload(local_uses_, layout_.device));
    if (store) store();
    return;
  }

  // Every shard's owner is told which parameters were used.
  const Group& shards = layout_.scatter_group();
  buffers.push_back({upload(local_uses_.repeat({shards.size()}), layout_.device), uses_, {}});
  local_uses_.zero_();
  if (shards.size() == 1) uses_.copy_(buffers.back().whole);

  const AccumulateMode mode =
      policy_.reduces_every_backward ? AccumulateMode::kAdd : AccumulateMode::kReplace;
  reduce_ = submit(
      "reduce " + layout_.name,
      [buffers, mode, store = std::move(store), all_reduces = last && !layout_.splits_all_reduce,
       earlier = reduce_, shards, copies = layout_.replicate_group] {
        earlier.wait_in_task();  // it adds to the same sums
        if (shards.size() > 1) reduce_scatter_shards(shards, buffers, mode);
        if (all_reduces) all_reduce_shards(copies, buffers);
        if (store) store();
      });
}

void BucketGradients::start_gather(const Submit& submit) {
  if (!layout_.splits_all_reduce) return;
  ShardedBuffers buffers = take_sums(/*last=*/true);
  // The tensor-parallel copies of a piece have been summed, and must stay equal.
  if (std::ranges::any_of(layout_.slots, has_fused_tp_replica))
    buffers[kMatrices].codec.wire = Wire::kExact;
  reduce_ =
      submit("gather the gradient of " + layout_.name,
             [buffers, copies = layout_.replicate_group] { all_gather_shards(copies, buffers); });
}

void BucketGradients::await() {
  std::exchange(reduce_, {}).wait();
}

// Compact gradients need no clearing, since the next step's last reduction overwrites them all.
void BucketGradients::clear() {
  if (!policy_.trainable) return;
  for (Sums& sums : segments_) {
    if (!policy_.keeps_whole_gradient) sums.whole.reset();
    if (policy_.has_compact_state()) sums.shard.reset();
    for (const at::Tensor& sum : {sums.whole, sums.shard}) {
      if (sum.defined()) sum.zero_();
    }
  }
  for (const at::Tensor& counts : {local_uses_, uses_, finite_probes_}) counts.zero_();
  std::ranges::fill(first_sources_, std::nullopt);
  other_sums_.clear();
  reduced_for_step_ = false;
}

std::optional<std::string> BucketGradients::find_non_finite() const {
  for (size_t i = 0; i < stored_.size(); ++i) {
    const BucketLayout::Part& part = layout_.parts[i];
    const at::Tensor probe =
        is_alone() ? stored_[i].decoded().sum() : finite_probes_[static_cast<int64_t>(part.slot)];
    if (!std::isfinite(probe.item<float>())) return part.piece.name;
  }
  return std::nullopt;
}

int64_t BucketGradients::whole_bytes() const {
  return (layout_.counts[kMatrices] + layout_.counts[kVectors]) * int64_t{sizeof(float)};
}

int64_t BucketGradients::persistent_bytes() const {
  if (!policy_.trainable) return 0;
  if (!policy_.has_compact_state())
    return whole_bytes() / (policy_.keeps_whole_gradient ? 1 : policy_.shards);
  int64_t bytes = 0;
  for (const StoredValues& gradient : stored_) bytes += gradient.nbytes();
  return bytes;
}

int64_t BucketGradients::transient_bytes() const {
  int64_t bytes = 0;
  for (const Sums& sums : segments_) {
    if (!policy_.keeps_whole_gradient) bytes += bytes_of(sums.whole);
    if (policy_.has_compact_state()) bytes += bytes_of(sums.shard);
  }
  return bytes;
}

}  // namespace farspan

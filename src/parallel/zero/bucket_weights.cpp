#include "parallel/zero/bucket_weights.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "ops/kernels.h"
#include "parallel/zero/shard_transfers.h"
#include "parallel/zero/weight_changes.h"

namespace farspan {
namespace {

void set_storage_bytes(const at::Tensor& tensor, size_t bytes) {
  const c10::DeviceGuard guard(tensor.device());
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

}  // namespace

BucketWeights::BucketWeights(const BucketLayout& layout, CodecSpec codec)
    : layout_(layout),
      policy_(layout.policy),
      codec_(std::move(codec)),
      segments_{allocate(kMatrices), allocate(kVectors)} {
  if (policy_.is_quantized()) {
    codec_.wire = Wire::kExact;
    decoded_ =
        at::empty({layout.counts[kMatrices]}, at::dtype(policy_.dtype).device(layout.device));
    set_storage_bytes(decoded_, 0);
  }
  release();
}

BucketWeights::Buffers BucketWeights::allocate(Segment segment) const {
  const StorageFormat format = policy_.formats[segment].master;
  const int64_t count = layout_.counts[segment];
  const at::TensorOptions options = at::dtype(policy_.dtype).device(layout_.device);
  Buffers buffers{has_blocks(format)
                      ? at::empty({stored_bytes(format, count)}, options.dtype(at::kByte))
                      : at::empty({count}, options)};
  const at::Tensor own = part_of(layout_.shard_group, buffers.whole);
  if (policy_.separates_masters[segment]) {
    buffers.master = StoredValues::zeros(format, layout_.shard_count(segment),
                                         policy_.trainable ? options.dtype(at::kFloat) : options);
    if (policy_.sends_changes) own.zero_();
  } else if (has_blocks(format)) {
    buffers.master = StoredValues::from_bytes(format, layout_.shard_count(segment), own.zero_());
  } else if (format == StorageFormat::kCorrectedBf16) {
    buffers.master = StoredValues::with_corrections(own.zero_());
  } else {
    buffers.master = own.zero_();
  }
  return buffers;
}

void BucketWeights::describe(const BucketLayout::Part& part, Slice& slice) const {
  const Buffers& buffers = segments_[part.segment];
  slice.master = buffers.master.narrow(part.first, part.count());
  if (residency_ == Residency::kPreviewed || (part.segment == kMatrices && policy_.sends_changes))
    slice.copy =
        part_of(layout_.shard_group, buffers.current()).narrow(0, part.first, part.count());
  if (policy_.shards == 1 && !buffers.is_master_a_view())
    slice.cast = buffers.whole.narrow(0, part.first, part.count());
}

void BucketWeights::start_gather(const Submit& submit) {
  if (residency_ != Residency::kSharded && residency_ != Residency::kStale) return;
  ShardedBuffers buffers;
  for (const Segment segment : kSegments) {
    const Buffers& own = segments_[segment];
    if (residency_ == Residency::kSharded) set_storage_bytes(own.whole, own.whole.nbytes());
    buffers.push_back({own.whole, own.master.data(), codec_for(segment, codec_)});
  }
  residency_ = Residency::kGathering;
  const Group& shards = layout_.shard_group;
  if (shards.size() == 1) {
    for (const ShardedBuffer& buffer : buffers) {
      if (!buffer.shard.is_alias_of(buffer.whole)) buffer.whole.copy_(buffer.shard);
    }
    return;
  }
  if (change_.defined()) {
    gather_ = submit(
        "gather " + layout_.name, [matrices = buffers[kMatrices], vectors = buffers[kVectors],
                                   change = std::exchange(change_, {}), shards]() mutable {
          vectors.shard = vectors.shard.to(vectors.whole.scalar_type());
          all_gather_changes(shards, change, matrices.codec, matrices.whole, {vectors});
        });
    return;
  }
  // The ranks have no copy to change yet, so the owners send theirs exactly.
  if (policy_.sends_changes) {
    ShardedBuffer& matrices = buffers[kMatrices];
    matrices = {matrices.whole, part_of(shards, matrices.whole), {Wire::kExact, codec_.stats}};
  }
  gather_ = submit("gather " + layout_.name, [buffers, shards]() mutable {
    for (ShardedBuffer& buffer : buffers) {
      if (buffer.codec.wire == Wire::kExact)
        buffer.shard = buffer.shard.to(buffer.whole.scalar_type());
    }
    all_gather_shards(shards, buffers);
  });
}

void BucketWeights::await() {
  if (residency_ != Residency::kGathering) return;
  std::exchange(gather_, {}).wait();
  residency_ = Residency::kUnsharded;
}

void BucketWeights::release() {
  if (policy_.keeps_whole_weights || residency_ == Residency::kSharded) return;
  await();
  for (const Buffers& buffers : segments_) set_storage_bytes(buffers.whole, 0);
  residency_ = Residency::kSharded;
}

void BucketWeights::decode() {
  if (!decoded_.defined() || std::exchange(is_decoded_, true)) return;
  set_storage_bytes(decoded_, decoded_.nbytes());
  const StoredValues stored = StoredValues::from_bytes(
      policy_.formats[kMatrices].master, layout_.counts[kMatrices], segments_[kMatrices].whole);
  // The pieces of a parameter are decoded without the gaps between them.
  std::vector<int64_t> decoded_counts(layout_.slots.size());
  for (const BucketLayout::Part& part : layout_.parts) {
    if (part.segment != kMatrices) continue;
    const int64_t count = numel(part.piece.region.extent);
    const int64_t start = layout_.slots[part.slot].offset + decoded_counts[part.slot];
    Kernels::on(layout_.device)
        .decode_stored(stored.narrow(part.offset, count), decoded_.narrow(0, start, count));
    decoded_counts[part.slot] += count;
  }
}

void BucketWeights::free_decoded() {
  if (std::exchange(is_decoded_, false)) set_storage_bytes(decoded_, 0);
}

at::Tensor BucketWeights::value_of(size_t slot) const {
  const Segment segment = layout_.slots[slot].segment;
  const bool is_quantized = segment == kMatrices && decoded_.defined();
  const bool have_arrived =
      residency_ == Residency::kUnsharded || residency_ == Residency::kPreviewed;
  if (is_quantized ? !is_decoded_ : !have_arrived)
    throw Error("the weights of {} have not arrived", layout_.name);
  // The view gets its own version counter, so autograd does not take a new all-gather for an edit.
  return layout_.view(is_quantized ? decoded_ : segments_[segment].current(), slot).variable_data();
}

bool BucketWeights::is_transient_view(const at::Tensor& tensor) const {
  if (!tensor.has_storage()) return false;
  if (decoded_.defined() && tensor.is_alias_of(decoded_)) return true;
  return !policy_.keeps_whole_weights &&
         std::ranges::any_of(
             segments_, [&](const Buffers& buffers) { return tensor.is_alias_of(buffers.whole); });
}

bool BucketWeights::start_preview() {
  if (std::exchange(residency_, Residency::kPreviewed) == Residency::kPreviewed) return false;
  for (Buffers& buffers : segments_) {
    if (buffers.is_master_a_view())
      buffers.preview = buffers.whole.new_empty(buffers.whole.sizes());
  }
  return true;
}

void BucketWeights::free_preview() {
  for (Buffers& buffers : segments_) buffers.preview.reset();
}

void BucketWeights::on_masters_changed(Casts casts) {
  if (residency_ == Residency::kPreviewed) {
    residency_ = Residency::kUnsharded;
    return;
  }
  await();
  if (casts == Casts::kWritten && policy_.shards == 1) return;
  if (policy_.sends_changes && layout_.counts[kMatrices] > 0) {
    const Buffers& matrices = segments_[kMatrices];
    change_ = take_change(matrices.master.decoded(), part_of(layout_.shard_group, matrices.whole),
                          codec_);
    if (residency_ != Residency::kUnsharded) change_.reset();
    clear_padding();
  }
  if (policy_.keeps_whole_weights) residency_ = Residency::kStale;
  release();
}

// int4 spreads its rounding over a block's padding, which no checkpoint holds.
void BucketWeights::clear_padding() const {
  for (const BucketLayout::Slot& slot : layout_.slots) {
    if (slot.segment != kMatrices) continue;
    const int64_t end = slot.offset + slot.parameter->count();
    segments_[kMatrices].whole.slice(0, end, at::round_up(end, kBlockValues)).zero_();
  }
}

int64_t BucketWeights::gathered_bytes() const {
  return bytes_of(segments_[kMatrices].whole) + bytes_of(segments_[kVectors].whole);
}

int64_t BucketWeights::persistent_bytes() const {
  int64_t bytes = policy_.keeps_whole_weights ? gathered_bytes() : 0;
  for (const Buffers& buffers : segments_)
    bytes += buffers.master.nbytes() -
             (buffers.is_master_a_view() ? bytes_of(buffers.master.data()) : 0);
  return bytes;
}

int64_t BucketWeights::transient_bytes() const {
  int64_t bytes = !policy_.keeps_whole_weights && are_gathered() ? gathered_bytes() : 0;
  for (const Buffers& buffers : segments_) bytes += bytes_of(buffers.preview);
  return bytes + (is_decoded_ ? bytes_of(decoded_) : 0);
}

}  // namespace farspan

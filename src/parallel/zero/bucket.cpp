#include "parallel/zero/bucket.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "parallel/zero/shard_transfers.h"
#include "parallel/zero/weight_changes.h"

namespace farspan {
namespace {

int64_t round_up(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

int64_t bytes_of(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<int64_t>(tensor.nbytes()) : 0;
}

void set_storage_bytes(const at::Tensor& tensor, size_t bytes) {
  const c10::DeviceGuard guard(tensor.device());
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

at::Tensor part_of(const Group& group, const at::Tensor& whole) {
  const int64_t count = whole.numel() / group.size();
  return whole.narrow(0, group.rank() * count, count);
}

// Such a piece can share a quantization block with one that differs between tensor-parallel ranks.
bool has_fused_tp_replica(const Parameter& parameter) {
  return parameter.pieces().size() > 1 &&
         std::ranges::any_of(parameter.pieces(),
                             [](const Piece& piece) { return piece.tp_replicas.count > 1; });
}

}  // namespace

std::vector<bool> were_used(const std::vector<Slice>& slices) {
  if (slices.empty()) return {};
  Tensors counts;
  for (const Slice& slice : slices) counts.push_back(slice.uses);
  const at::Tensor is_used = download(at::stack(counts)).gt(0);
  const bool* first = is_used.const_data_ptr<bool>();
  return std::vector<bool>(first, first + is_used.numel());
}

bool all_finite(const at::Tensor& values) {
  if (values.numel() == 0) return true;
  const auto [least, most] = values.aminmax();
  return std::isfinite(least.item<double>()) && std::isfinite(most.item<double>());
}

Bucket::Bucket(std::string name, const std::vector<Parameter*>& parameters, ZeroSpec spec,
               const Mesh& mesh)
    : name_(std::move(name)),
      device_(mesh.context.device()),
      spec_(std::move(spec)),
      shard_group_(mesh.shard),
      replicate_group_(mesh.replicate),
      trainable_(parameters.front()->trainable()),
      splits_(spec_.splits_all_reduce && trainable_ && shard_group_.size() == 1 &&
              replicate_group_.size() > 1) {
  // Frozen weights have no optimizer state or gradient, so only ZeRO-3 shards anything of theirs.
  if (!trainable_ && spec_.zero < 3) shard_group_ = Group(mesh.context);
  sharded_ = ShardingPolicy::of(spec_.zero, shard_group_.size());
  spec_.dtype = parameters.front()->dtype.value_or(spec_.dtype);

  for (Parameter* parameter : parameters) {
    if (parameter->bucket_ != nullptr) {
      throw Error("{} is in two units; give a shared weight a unit of its own, and run it twice",
                  parameter->pieces().front().name);
    }
    parameter->bucket_ = this;
    parameter->slot_ = slots_.size();
    const Kind kind = parameter->is_matrix() ? kMatrices : kVectors;
    slots_.push_back({parameter, kind, segments_[kind].count});
    // Each matrix starts a quantization block, so no scale spans two tensors or depends on the
    // layout.
    segments_[kind].count +=
        round_up(parameter->padded_numel(), kind == kMatrices ? kBlockValues : 1);
  }
  allocate(kMatrices);
  allocate(kVectors);
  local_uses_ = at::zeros({std::ssize(slots_)}, at::kFloat);
  uses_ = zeros(std::ssize(slots_));
  finite_probes_ = zeros(std::ssize(slots_));
  release();
}

at::Tensor Bucket::zeros(int64_t count, at::ScalarType dtype) const {
  return at::zeros({count}, at::dtype(dtype).device(device_));
}

void Bucket::allocate(Kind kind) {
  Segment& segment = segments_[kind];
  segment.count =
      round_up(segment.count, scatter_group().size() * (kind == kMatrices ? kBlockValues : 1));
  segment.shard = segment.count / shard_group_.size();

  segment.weights = at::empty({segment.count}, at::dtype(spec_.dtype).device(device_));
  const bool separate =
      trainable_ ? sharded_.separates_masters(spec_.dtype, codec(kind, spec_.weights).wire)
                 : sharded_.weights;
  if (!separate) {
    segment.master = part_of(shard_group_, segment.weights).zero_();
  } else {
    segment.master = zeros(segment.shard, trainable_ ? at::kFloat : spec_.dtype);
  }

  if (!trainable_) return;
  if (sends_changes()) part_of(shard_group_, segment.weights).zero_();
  if (!sharded_.gradients) {
    segment.gradient = zeros(segment.count);
    segment.sum = part_of(shard_group_, segment.gradient);
  } else {
    segment.sum = zeros(segment.shard);
  }
}

CodecSpec Bucket::codec(Kind kind, const CodecSpec& chosen) const {
  return {kind == kMatrices ? chosen.wire : Wire::kExact, chosen.stats};
}

at::Tensor Bucket::view(const at::Tensor& whole, const Slot& slot) const {
  return whole.narrow(0, slot.offset, slot.parameter->count()).view(slot.parameter->shape());
}

// `first` is where `gradient` starts in the segment's shard.
at::Tensor Bucket::counted_part(const Segment& segment, const at::Tensor& gradient,
                                int64_t first) const {
  if (!gradient.defined()) return {};
  const Interval part = even_part(segment.shard, replicate_group_.size(), replicate_group_.rank());
  const int64_t start = part.start - first;
  return gradient.slice(0, std::max<int64_t>(0, start), std::max<int64_t>(0, start + part.length));
}

std::vector<Slice> Bucket::make_slices(bool all_copies) const {
  std::vector<Slice> slices;
  for (const Slot& slot : slots_) {
    const Segment& segment = segments_[slot.kind];
    int64_t start =
        slot.offset - shard_group_.rank() * segment.shard;  // of the piece, in the shard
    for (Piece piece : slot.parameter->pieces()) {
      const int64_t count = piece.region.count();
      piece.region.begin = std::clamp<int64_t>(-start, 0, count);
      piece.region.end = std::clamp<int64_t>(segment.shard - start, 0, count);
      const int64_t first = std::clamp<int64_t>(start, 0, segment.shard);
      const auto part = [&](const at::Tensor& shard) {
        return shard.defined() ? shard.narrow(0, first, piece.region.count()) : shard;
      };
      slices.push_back({piece, part(segment.master), part(segment.sum),
                        uses_[static_cast<int64_t>(slot.parameter->slot_)]});
      Slice& slice = slices.back();
      slice.counted = counted_part(segment, slice.gradient, first);
      if (all_copies || (slot.kind == kMatrices && sends_changes()))
        slice.copy = part(part_of(shard_group_, segment.compute_weights()));
      if (shard_group_.size() == 1 && !segment.master.is_alias_of(segment.weights))
        slice.cast = part(segment.weights);
      start += count;
    }
  }
  return slices;
}

void Bucket::start_gather(const Submit& submit) {
  if (residency_ != Residency::kSharded && residency_ != Residency::kStale) return;
  ShardedBuffers buffers;
  for (const Kind kind : {kMatrices, kVectors}) {
    const Segment& segment = segments_[kind];
    if (residency_ == Residency::kSharded) {
      set_storage_bytes(segment.weights, segment.weights.nbytes());
    }
    buffers.push_back({segment.weights, segment.master, codec(kind, spec_.weights)});
  }
  residency_ = Residency::kGathering;
  if (shard_group_.size() == 1) {
    for (const ShardedBuffer& buffer : buffers) {
      if (!buffer.shard.is_alias_of(buffer.whole)) buffer.whole.copy_(buffer.shard);
    }
    return;
  }
  if (change_.defined()) {
    gather_ = submit(
        "gather " + name_, [matrices = buffers[kMatrices], vectors = buffers[kVectors],
                            change = std::exchange(change_, {}), shards = shard_group_]() mutable {
          vectors.shard = vectors.shard.to(vectors.whole.scalar_type());
          all_gather_changes(shards, change, matrices.codec, matrices.whole, {vectors});
        });
    return;
  }
  // The ranks have no copy to change yet, so the owners send theirs exactly.
  if (sends_changes()) {
    ShardedBuffer& matrices = buffers[kMatrices];
    matrices = {matrices.whole,
                part_of(shard_group_, matrices.whole),
                {Wire::kExact, matrices.codec.stats}};
  }
  gather_ = submit("gather " + name_, [buffers, shards = shard_group_]() mutable {
    for (ShardedBuffer& buffer : buffers) {
      if (buffer.codec.wire == Wire::kExact)
        buffer.shard = buffer.shard.to(buffer.whole.scalar_type());
    }
    all_gather_shards(shards, buffers);
  });
}

void Bucket::await_weights() {
  if (residency_ != Residency::kGathering) return;
  std::exchange(gather_, {}).wait();
  residency_ = Residency::kUnsharded;
}

at::Tensor Bucket::value_of(const Parameter& parameter) const {
  if (residency_ != Residency::kUnsharded && residency_ != Residency::kPreviewed)
    throw Error("the weights of {} have not arrived", name_);
  const Slot& slot = slots_[parameter.slot_];
  // The view gets its own version counter, so autograd does not take a new all-gather for an edit.
  return view(segments_[slot.kind].compute_weights(), slot).variable_data();
}

bool Bucket::is_transient_view(const at::Tensor& tensor) const {
  return sharded_.weights && tensor.has_storage() &&
         std::ranges::any_of(segments_, [&](const Segment& segment) {
           return tensor.is_alias_of(segment.weights);
         });
}

void Bucket::release() {
  if (!sharded_.weights || residency_ == Residency::kSharded) return;
  await_weights();
  for (const Segment& segment : segments_) set_storage_bytes(segment.weights, 0);
  residency_ = Residency::kSharded;
}

void Bucket::preview(const Preview& fill) {
  if (std::exchange(residency_, Residency::kPreviewed) == Residency::kPreviewed) return;
  for (Segment& segment : segments_) {
    if (segment.master.is_alias_of(segment.weights))
      segment.preview = segment.weights.new_empty({segment.count});
  }
  for (const Slice& slice : make_slices(/*all_copies=*/true)) fill(slice);
}

void Bucket::free_preview() {
  for (Segment& segment : segments_) segment.preview.reset();
}

void Bucket::on_masters_changed(Casts casts) {
  if (residency_ == Residency::kPreviewed) {
    residency_ = Residency::kUnsharded;
    return;
  }
  await_weights();
  if (casts == Casts::kWritten && shard_group_.size() == 1) return;
  if (const Segment& matrices = segments_[kMatrices]; sends_changes() && matrices.count > 0) {
    change_ = take_change(matrices.master, part_of(shard_group_, matrices.weights), spec_.weights);
    if (residency_ != Residency::kUnsharded) change_.reset();
    clear_padding();
  }
  if (!sharded_.weights) residency_ = Residency::kStale;
  release();
}

// int4 spreads its rounding over a block's padding, which no checkpoint holds.
void Bucket::clear_padding() const {
  for (const Slot& slot : slots_) {
    if (slot.kind != kMatrices) continue;
    const int64_t end = slot.offset + slot.parameter->count();
    segments_[kMatrices].weights.slice(0, end, round_up(end, kBlockValues)).zero_();
  }
}

at::Tensor Bucket::gradient_of(size_t slot) {
  if (before_gradient) before_gradient();
  if (reduced_for_step_) {
    throw Error("{} got a gradient after the step's last backward had sent it", name_);
  }
  Segment& segment = segments_[slots_[slot].kind];
  if (!segment.gradient.defined()) segment.gradient = zeros(segment.count);
  local_uses_.data_ptr<float>()[slot] = 1;
  at::Tensor sum = view(segment.gradient, slots_[slot]);
  std::optional<int>& first_source = slots_[slot].source;
  if (!first_source) first_source = source_;
  if (first_source == source_) return sum;
  at::Tensor& other = other_sums_[{slot, source_}];
  if (!other.defined()) other = sum.new_zeros(sum.sizes());
  return other;
}

void Bucket::start_reduce(const Submit& submit, bool last) {
  if (!sharded_.gradients && !last) return;
  reduced_for_step_ = last;
  for (const auto& [key, sum] : std::exchange(other_sums_, {})) {
    const Slot& slot = slots_[key.first];
    view(segments_[slot.kind].gradient, slot).add_(sum);
  }
  if (shard_group_.size() == 1 && replicate_group_.size() == 1) {
    uses_.copy_(upload(local_uses_, device_));
    return;
  }

  // Probe now, since after the reduction nobody can tell which rank's gradient was not finite.
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (local_uses_.data_ptr<float>()[i] == 0) continue;
    const at::Tensor local = view(segments_[slots_[i].kind].gradient, slots_[i]);
    finite_probes_[static_cast<int64_t>(i)].add_(local.sum());
  }

  ShardedBuffers buffers;
  for (const Kind kind : {kMatrices, kVectors}) {
    Segment& segment = segments_[kind];
    if (!segment.gradient.defined()) segment.gradient = zeros(segment.count);
    buffers.push_back({segment.gradient,
                       splits_ ? part_of(replicate_group_, segment.gradient) : segment.sum,
                       codec(kind, spec_.gradients)});
    if (sharded_.gradients) segment.gradient.reset();
  }
  // Every shard's owner is told which parameters were used.
  buffers.push_back({upload(local_uses_.repeat({scatter_group().size()}), device_), uses_, {}});
  local_uses_.zero_();
  if (scatter_group().size() == 1) uses_.copy_(buffers.back().whole);

  const AccumulateMode mode = sharded_.gradients ? AccumulateMode::kAdd : AccumulateMode::kReplace;
  reduce_ =
      submit("reduce " + name_, [buffers, mode, all_reduces = last && !splits_, earlier = reduce_,
                                 shards = scatter_group(), copies = replicate_group_] {
        earlier.wait_in_task();  // it adds to the same sums
        if (shards.size() > 1) reduce_scatter_shards(shards, buffers, mode);
        if (all_reduces) all_reduce_shards(copies, buffers);
      });
}

void Bucket::start_gradient_gather(const Submit& submit) {
  if (!splits_) return;
  ShardedBuffers buffers;
  for (const Kind kind : {kMatrices, kVectors}) {
    const at::Tensor& gradient = segments_[kind].gradient;
    buffers.push_back(
        {gradient, part_of(replicate_group_, gradient), codec(kind, spec_.gradients)});
  }
  // The tensor-parallel copies of a piece have been summed, and must stay equal.
  if (std::ranges::any_of(slots_,
                          [](const Slot& slot) { return has_fused_tp_replica(*slot.parameter); }))
    buffers[kMatrices].codec.wire = Wire::kExact;
  reduce_ = submit("gather the gradient of " + name_,
                   [buffers, copies = replicate_group_] { all_gather_shards(copies, buffers); });
}

void Bucket::await_reduce() {
  std::exchange(reduce_, {}).wait();
}

void Bucket::clear_gradients() {
  if (!trainable_) return;
  for (Segment& segment : segments_) {
    if (sharded_.gradients) segment.gradient.reset();
    (sharded_.gradients ? segment.sum : segment.gradient).zero_();
  }
  for (const at::Tensor& counts : {local_uses_, uses_, finite_probes_}) counts.zero_();
  for (Slot& slot : slots_) slot.source.reset();
  other_sums_.clear();
  reduced_for_step_ = false;
}

std::optional<std::string> Bucket::non_finite_gradient() const {
  if (!trainable_) return std::nullopt;
  const bool alone = shard_group_.size() == 1 && replicate_group_.size() == 1;
  for (const Slot& slot : slots_) {
    const at::Tensor probe = alone ? view(segments_[slot.kind].gradient, slot).sum()
                                   : finite_probes_[static_cast<int64_t>(slot.parameter->slot_)];
    if (!std::isfinite(probe.item<float>())) return slot.parameter->pieces().front().name;
  }
  return std::nullopt;
}

int64_t Bucket::weight_bytes() const {
  return bytes_of(segments_[kMatrices].weights) + bytes_of(segments_[kVectors].weights);
}

int64_t Bucket::gradient_bytes() const {
  return (segments_[kMatrices].count + segments_[kVectors].count) * int64_t{sizeof(float)};
}

int64_t Bucket::transient_bytes() const {
  int64_t bytes = sharded_.weights && holds_weights() ? weight_bytes() : 0;
  for (const Segment& segment : segments_) {
    if (sharded_.gradients) bytes += bytes_of(segment.gradient);
    bytes += bytes_of(segment.preview);
  }
  return bytes;
}

Bucket::PersistentBytes Bucket::persistent_bytes() const {
  PersistentBytes total;
  for (const Segment& segment : segments_) {
    if (!sharded_.weights) total.weights += bytes_of(segment.weights);
    if (!segment.master.is_alias_of(segment.weights)) total.weights += bytes_of(segment.master);
    total.gradients += bytes_of(sharded_.gradients ? segment.sum : segment.gradient);
  }
  return total;
}

}  // namespace farspan

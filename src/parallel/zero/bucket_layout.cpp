#include "parallel/zero/bucket_layout.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <utility>

namespace farspan {
namespace {

// Each matrix starts a quantization block, so no scale spans two tensors or depends on the layout.
int64_t alignment_of(Segment segment) {
  return segment == kMatrices ? kBlockValues : 1;
}

}  // namespace

BucketLayout::BucketLayout(std::string bucket_name, const std::vector<Parameter*>& parameters,
                           const ZeroSpec& spec, const Mesh& mesh)
    : name(std::move(bucket_name)),
      device(mesh.context.device()),
      policy(StoragePolicy::of(spec, mesh.shard.size(),
                               BucketKind::of(*parameters.front(), spec.storage))),
      shard_group(policy.shards == mesh.shard.size() ? mesh.shard : Group(mesh.context)),
      replicate_group(mesh.replicate),
      // The second half needs the whole gradient until the next forward.
      splits_all_reduce(spec.splits_all_reduce && policy.trainable && policy.keeps_whole_gradient &&
                        shard_group.size() == 1 && replicate_group.size() > 1) {
  for (Parameter* parameter : parameters) {
    const Segment segment = parameter->segment();
    const int64_t start = counts[segment];
    int64_t next = start;
    for (const Piece& piece : parameter->pieces()) {
      parts.push_back({piece, slots.size(), segment, next});
      // Pieces that are stored in blocks are loaded and decoded one by one, so each starts a block.
      next += at::round_up(piece.region.count(), policy.is_quantized() ? alignment_of(segment) : 1);
    }
    slots.push_back({parameter, segment, start});
    counts[segment] =
        at::round_up(std::max(next, start + parameter->padded_numel()), alignment_of(segment));
  }
  for (const Segment segment : kSegments)
    counts[segment] = at::round_up(counts[segment], scatter_group().size() * alignment_of(segment));

  for (Part& part : parts) {
    const int64_t shard = shard_count(part.segment);
    const int64_t start = part.offset - shard_group.rank() * shard;
    const int64_t count = part.count();
    part.piece.region.begin = std::clamp<int64_t>(-start, 0, count);
    part.piece.region.end = std::clamp<int64_t>(shard - start, 0, count);
    part.first = std::clamp<int64_t>(start, 0, shard);
  }
}

at::Tensor BucketLayout::view(const at::Tensor& whole, size_t slot) const {
  const Parameter& parameter = *slots[slot].parameter;
  return whole.narrow(0, slots[slot].offset, parameter.count()).view(parameter.shape());
}

at::Tensor BucketLayout::zeros(int64_t count, at::ScalarType dtype) const {
  return at::zeros({count}, at::dtype(dtype).device(device));
}

at::Tensor part_of(const Group& group, const at::Tensor& whole) {
  const int64_t count = whole.numel() / group.size();
  return whole.narrow(0, group.rank() * count, count);
}

CodecSpec codec_for(Segment segment, const CodecSpec& chosen) {
  return {segment == kMatrices ? chosen.wire : Wire::kExact, chosen.stats};
}

int64_t bytes_of(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<int64_t>(tensor.nbytes()) : 0;
}

}  // namespace farspan

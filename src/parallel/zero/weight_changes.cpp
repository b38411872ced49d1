#include "parallel/zero/weight_changes.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include "comm/packing.h"

namespace farspan {
namespace {

constexpr int64_t kSampledValues = 8192;

void add_change(const at::Tensor& bytes, Wire wire, const at::Tensor& copy) {
  unpack(bytes, {.values = copy, .encoding = wire, .add = true});
}

}  // namespace

at::Tensor take_change(const at::Tensor& master, const at::Tensor& copy, const CodecSpec& codec) {
  const at::Tensor bytes = master.new_empty({encoded_bytes(codec.wire, master.numel())}, at::kByte);
  pack(master - copy, {codec.wire}, bytes);
  add_change(bytes, codec.wire, copy);
  if (codec.stats) {
    const int64_t stride = master.numel() / kSampledValues + 1;
    const at::Tensor sample = master.slice(0, 0, std::nullopt, stride);
    const at::Tensor error = sample - copy.slice(0, 0, std::nullopt, stride);
    codec.stats->add(at::stack({error, sample}).to(at::kDouble).square_().sum(1));
  }
  return bytes;
}

void all_gather_changes(const Group& group, const at::Tensor& change, const CodecSpec& codec,
                        const at::Tensor& whole, ShardedBuffers others) {
  const at::Tensor changes = change.new_empty({group.size(), change.numel()});
  others.push_back({changes.view(-1), change, {Wire::kExact, codec.stats}});
  all_gather_shards(group, others);
  const at::Tensor copies = whole.view({group.size(), whole.numel() / group.size()});
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank == group.rank()) continue;
    add_change(changes[rank], codec.wire, copies[rank]);
    group.context().counters().saved_bytes +=
        static_cast<int64_t>(copies[rank].nbytes()) - change.numel();
  }
}

}  // namespace farspan

#include "parallel/zero/shard_transfers.h"

#include <algorithm>

namespace farspan {
namespace {

// A collective copies its tensors into a send buffer, so a huge one goes in rounds. NCCL's own
// collectives need no such buffer, and each round costs a GPU several launches.
int64_t round_values(const Group& group) {
  return int64_t{1} << (group.is_nccl_backed() ? 29 : 22);
}

// Calls `transfer` once per round; `cut` gives the part of a shard that belongs to that round.
template <typename Transfer>
void in_rounds(const ShardedBuffers& buffers, int64_t length, const Transfer& transfer) {
  int64_t longest = 0;
  for (const ShardedBuffer& buffer : buffers) longest = std::max(longest, buffer.shard.numel());
  for (int64_t start = 0; start == 0 || start < longest; start += length) {
    transfer([=](const at::Tensor& values) { return values.slice(0, start, start + length); });
  }
}

void transfer_shards(const Group& group, const ShardedBuffers& buffers,
                     const std::function<void(const std::vector<CollectiveArg>&)>& collective) {
  const int shards = group.size();
  const int64_t blocks = round_values(group) / shards / kBlockValues + 1;
  in_rounds(buffers, blocks * kBlockValues, [&](const auto& cut) {
    std::vector<CollectiveArg> args;
    for (const ShardedBuffer& buffer : buffers) {
      CollectiveArg& arg = args.emplace_back(CollectiveArg{{}, cut(buffer.shard), buffer.codec});
      const int64_t count = buffer.shard.numel();
      for (int rank = 0; rank < shards; ++rank) {
        arg.parts.push_back(cut(buffer.whole.narrow(0, rank * count, count)));
      }
    }
    collective(args);
  });
}

}  // namespace

void all_gather_shards(const Group& group, const ShardedBuffers& buffers) {
  transfer_shards(group, buffers, [&](const auto& args) { all_gather(group, args); });
}

void reduce_scatter_shards(const Group& group, const ShardedBuffers& buffers, AccumulateMode mode) {
  transfer_shards(group, buffers, [&](const auto& args) { reduce_scatter(group, args, mode); });
}

void all_reduce_shards(const Group& group, const ShardedBuffers& buffers) {
  in_rounds(buffers, round_values(group), [&](const auto& cut) {
    std::vector<AllReduceArg> args;
    args.reserve(buffers.size());
    for (const ShardedBuffer& buffer : buffers) args.push_back({cut(buffer.shard), buffer.codec});
    all_reduce(group, args);
  });
}

}  // namespace farspan

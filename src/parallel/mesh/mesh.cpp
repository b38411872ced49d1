#include "parallel/mesh/mesh.h"

namespace farspan {

Mesh Mesh::make(const RankContext& context, const Layout& layout, const Group& world,
                const GroupFactory& factory) {
  const int rank = world.rank();
  const auto make = [&](const char* name, const std::vector<int>& ranks) {
    return ranks.size() == 1 ? Group(context, rank)
                             : factory(name, ranks, GroupUse::kDeviceCollectives);
  };
  Mesh mesh{context, world};
  mesh.factory = factory;
  mesh.tp = make("tensor", layout.tp_group(rank));
  mesh.dp = make("replicas", layout.dp_group(rank));
  // One worker uses all three data-parallel groups, so those with the same ranks can be one group.
  const auto within_dp = [&](const char* name, const std::vector<int>& ranks) {
    return std::ssize(ranks) == mesh.dp.size() ? mesh.dp : make(name, ranks);
  };
  mesh.shard = within_dp("shards", layout.shard_group(rank));
  mesh.replicate = within_dp("copies", layout.replicate_group(rank));
  // See Note [Launch order].
  if (mesh.tp.is_nccl_backed() && mesh.dp.is_nccl_backed())
    mesh.worker = std::make_shared<CommWorker>(context);
  return mesh;
}

}  // namespace farspan

#include "checkpoint/export.h"

#include <ATen/ops/empty.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/error.h"

#include "comm/collectives.h"

namespace farspan {
namespace {

struct Holding {
  int rank;
  Region region;
};

// Returns, for each tensor, which rank owns which region of it.
std::map<std::string, std::vector<Holding>> gather_holdings(
    const Group& world, const std::multimap<std::string, const Slice*>& owned,
    const TensorShapes& shapes) {
  using Entry = std::tuple<std::string, Shape, Shape, int64_t, int64_t>;
  std::vector<Entry> mine;
  for (const auto& [name, slice] : owned) {
    const Region& region = slice->piece.region;
    mine.emplace_back(name, region.corner, region.extent, region.begin, region.end);
  }
  const std::vector<std::string> all = all_gather_text(world, nlohmann::json(mine).dump());
  std::map<std::string, std::vector<Holding>> holdings;
  for (int rank = 0; rank < world.size(); ++rank) {
    for (const auto& [name, corner, extent, begin, end] :
         nlohmann::json::parse(all[rank]).get<std::vector<Entry>>()) {
      holdings[name].push_back({rank, {shapes.at(name), corner, extent, begin, end}});
    }
  }
  return holdings;
}

}  // namespace

void gather_weights(const ShardedModel& model, const TensorShapes& shapes,
                    const std::function<void(const std::string&, const at::Tensor&)>& take) {
  const Mesh& mesh = model.mesh();
  mesh.context.enter("export the model");
  std::multimap<std::string, const Slice*> owned;
  for (const Slice& slice : model.slices()) {
    if (shapes.contains(slice.piece.name) && mesh.replicate.rank() == 0 &&
        slice.piece.tp_replicas.first == mesh.tp.rank()) {
      owned.emplace(slice.piece.name, &slice);
    }
  }
  for (const auto& [name, holdings] : gather_holdings(mesh.world, owned, shapes)) {
    std::vector<Outgoing> outgoing;
    for (auto [next, end] = owned.equal_range(name); next != end; ++next) {
      outgoing.push_back({next->second->master.decoded().to(at::kCPU, at::kFloat), {}, {0}});
    }
    if (mesh.world.rank() != 0) {
      mesh.world.exchange(outgoing, {});
      continue;
    }
    std::vector<Incoming> incoming;
    for (const auto& [rank, region] : holdings) {
      incoming.push_back({at::empty({region.count()}, at::kFloat), Wire::kExact, at::kFloat, rank});
    }
    mesh.world.exchange(outgoing, incoming);
    const Region all = Region::whole(shapes.at(name));
    const at::Tensor whole = at::empty({all.count()}, at::kFloat);
    for (size_t i = 0; i < incoming.size(); ++i) {
      for_each_shared_run(all, holdings[i].region, [&](const SharedRun& run) {
        std::memcpy(whole.data_ptr<float>() + run.in_first,
                    incoming[i].values.const_data_ptr<float>() + run.in_second,
                    run.count * sizeof(float));
      });
    }
    take(name, whole.view(all.shape));
  }
}

}  // namespace farspan

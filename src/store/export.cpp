#include "store/export.h"

#include <ATen/ops/empty.h>

#include <cstring>
#include <iomanip>
#include <optional>
#include <sstream>

#include "base/error.h"
#include "comm/collectives.h"
#include "format/model_folder.h"
#include "store/checkpoint.h"
#include "store/output.h"

namespace farspan {
namespace {

void write_finite(const ModelFolderWriter& writer, const std::string& name,
                  const at::Tensor& values) {
  if (!all_finite(values)) throw Error("{} is not finite, so no model was written", name);
  writer.write(name, values.const_data_ptr());
}

struct Holding {
  int rank;
  Region region;
};

// Who owns what of each tensor.
std::map<std::string, std::vector<Holding>> gather_holdings(
    const Group& job, const std::multimap<std::string, const Slice*>& owned,
    const std::map<std::string, Shape>& shapes) {
  std::ostringstream mine;
  for (const auto& [name, slice] : owned) {
    const Region& region = slice->piece.region;
    mine << std::quoted(name) << ' ' << region.begin << ' ' << region.end << ' ';
    for (size_t d = 0; d < region.shape.size(); ++d) {
      mine << region.corner[d] << ' ' << region.extent[d] << ' ';
    }
  }
  const std::vector<std::string> all = all_gather_text(job, mine.str());
  std::map<std::string, std::vector<Holding>> holdings;
  for (int rank = 0; rank < job.size(); ++rank) {
    std::istringstream theirs(all[rank]);
    for (std::string name; theirs >> std::quoted(name);) {
      Region region = Region::whole(shapes.at(name));
      theirs >> region.begin >> region.end;
      for (size_t d = 0; d < region.shape.size(); ++d) {
        theirs >> region.corner[d] >> region.extent[d];
      }
      holdings[name].push_back({rank, region});
    }
  }
  return holdings;
}

fs::path find_checkpoint(const fs::path& source) {
  for (const fs::path& checkpoints : {source / "checkpoints", source}) {
    if (!fs::is_directory(checkpoints)) continue;
    for (const int64_t step : checkpoint_steps(checkpoints)) {
      fs::path folder = checkpoint_folder(checkpoints, step);
      if (fs::exists(folder / kManifestName)) return folder;
    }
  }
  return source;
}

}  // namespace

void export_model(const Sharded& model, const std::map<std::string, Shape>& shapes,
                  const std::map<std::string, std::string>& assets, const fs::path& folder) {
  const Groups& groups = model.groups();
  groups.job.meter()->enter("export the model");
  std::multimap<std::string, const Slice*> owned;
  for (const Slice& slice : model.slices()) {
    if (groups.copies.rank() == 0 && slice.piece.holders.first == groups.tensor.rank()) {
      owned.emplace(slice.piece.name, &slice);
    }
  }
  auto holdings = gather_holdings(groups.job, owned, shapes);
  std::optional<ModelFolderWriter> writer;
  if (groups.job.rank() == 0) writer.emplace(folder, shapes, "F32", assets);

  for (const auto& [name, shape] : shapes) {
    const at::Tensor whole = at::empty({writer ? count_of(shape) : 0}, at::kFloat);
    std::vector<Outgoing> outgoing;
    for (auto [next, end] = owned.equal_range(name); next != end; ++next) {
      outgoing.push_back({next->second->master.to(at::kFloat), {}, {0}});
    }
    std::vector<Incoming> incoming;
    for (const auto& [rank, region] : writer ? holdings[name] : std::vector<Holding>()) {
      incoming.push_back({at::empty({region.count()}, at::kFloat), Wire::kExact, at::kFloat, rank});
    }
    groups.job.exchange(outgoing, incoming);
    if (!writer) continue;
    for (size_t i = 0; i < incoming.size(); ++i) {
      for_each_shared_run(Region::whole(shape), holdings[name][i].region,
                          [&](const SharedRun& run) {
                            std::memcpy(whole.data_ptr<float>() + run.in_first,
                                        incoming[i].values.const_data_ptr<float>() + run.in_second,
                                        run.count * sizeof(float));
                          });
    }
    write_finite(*writer, name, whole);
  }
  if (writer) writer->commit([&] { groups.job.meter()->activity->tick(); });
}

fs::path export_checkpoint(const fs::path& source, const fs::path& folder, at::ScalarType dtype) {
  fs::path found = find_checkpoint(source);
  Checkpoint checkpoint = Checkpoint::open(found);
  if (fs::exists(folder / kManifestName)) {
    throw InputError(
        "--out {} is a checkpoint, which an export would damage; choose another folder",
        folder.string());
  }
  const std::map<std::string, Shape> shapes = checkpoint.weight_shapes();
  ModelFolderWriter writer(folder, shapes, dtype == at::kBFloat16 ? "BF16" : "F32",
                           checkpoint.read_assets());
  for (const auto& [name, shape] : shapes) {
    const at::Tensor whole = at::empty({count_of(shape)}, at::kFloat);
    checkpoint.read(name, Role::kWeight, Region::whole(shape), whole);
    write_finite(writer, name, whole.to(dtype));
  }
  writer.commit();
  return found;
}

}  // namespace farspan

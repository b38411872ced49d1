#include "frontends/module/saving.h"

#include <algorithm>
#include <cmath>
#include <span>

#include <ATen/ATen.h>

#include "base/error.h"
#include "checkpoint/checkpoint.h"

#include "checkpoint/saver.h"
#include "comm/collectives.h"

namespace farspan {
namespace {

constexpr const char* kNotesName = "notes.pt";
constexpr std::string_view kMomentPrefix = "optimizer/";

// Each rank of a tensor-parallel group has a model of its own.
fs::path own_folder(const ShardedModuleState& model, const fs::path& folder) {
  const Communicator* tensor = model.settings().tensor.get();
  if (tensor == nullptr || tensor->size() == 1) return folder;
  return folder / fmt::format("part-{}-of-{}", tensor->rank() + 1, tensor->size());
}

// The groups that together span a model: its replicas, and its tensor-parallel ranks if any.
std::vector<Group> groups_of(const ShardedModuleState& model, const Mesh& mesh) {
  std::vector<Group> groups{mesh.world};
  if (const Communicator* tensor = model.settings().tensor.get()) groups.push_back(tensor->idle());
  return groups;
}

// Runs `work` on every rank. If it fails on any, all throw.
template <typename Failure>
void run_on_all(const std::vector<Group>& groups, const std::function<void()>& work) {
  std::optional<std::string> failure = attempt_together(groups.front(), work);
  for (const Group& group : std::span(groups).subspan(1)) {
    failure = attempt_together(group, [&] {
      if (failure) throw Error("{}", *failure);
    });
  }
  if (failure) throw Failure("{}", *failure);
}

// Over every rank of the groups.
int64_t largest(const std::vector<Group>& groups, int64_t value) {
  for (const Group& group : groups)
    value =
        std::llround(std::ranges::max(all_gather_numbers(group, {static_cast<double>(value)}))[0]);
  return value;
}

// The number of the newest save that every rank has, or 0. Each round rules out a number.
int64_t newest_shared_save(const std::vector<Group>& groups, const std::vector<int64_t>& own) {
  for (int64_t limit = largest(groups, own.empty() ? 0 : own.front());;) {
    const auto found = std::ranges::lower_bound(own, limit, std::greater<>());
    const int64_t lowest = -largest(groups, found == own.end() ? 0 : -*found);
    if (lowest == limit) return limit;
    limit = lowest;
  }
}

// `number` is that of the newest save that all ranks have in a folder given to save().
fs::path find_save(const fs::path& folder, int64_t number) {
  if (number > 0) return checkpoint_folder(folder / "checkpoints", number);
  if (!fs::is_directory(folder)) throw InputError("{} holds no saved model", folder.string());
  if (fs::exists(folder / "checkpoints")) {
    throw InputError(
        "no save in {} is complete on every rank; the first was cut short, or files are missing",
        folder.string());
  }
  return find_checkpoint(folder);
}

struct Loaded {
  int64_t number = 0;
  Tensors weights;
  Extras extras;
};

Loaded read_own_part(const ShardedModuleState& model, const fs::path& folder) {
  Checkpoint checkpoint = Checkpoint::open(folder);
  Loaded loaded{
      checkpoint.manifest().progress.step, {}, {{}, checkpoint.read_assets()[kNotesName]}};
  const auto read = [&](const std::string& name, size_t weight) {
    const at::Tensor& shard = model.weights()[weight].shard;
    const at::Tensor values = at::empty(shard.sizes(), at::kFloat);
    checkpoint.read(name, StateRole::kWeight, model.slice(weight).piece.region, values.view(-1));
    return values.to(shard.device());
  };
  std::map<std::string, size_t> places;
  for (const ShardedModuleState::Weight& weight : model.weights()) {
    places[weight.name] = loaded.weights.size();
    loaded.weights.push_back(read(weight.name, loaded.weights.size()));
  }
  for (const auto& [name, shape] : checkpoint.weight_shapes()) {
    if (places.contains(name)) continue;
    const size_t slash = name.find('/', kMomentPrefix.size());
    const auto place = places.find(name.substr(slash + 1));
    if (!name.starts_with(kMomentPrefix) || place == places.end()) {
      throw InputError("{} holds {}, which is no part of this model", folder.string(), name);
    }
    const std::string key = name.substr(kMomentPrefix.size(), slash - kMomentPrefix.size());
    loaded.extras.optimizer_state[place->second][key] = read(name, place->second);
  }
  return loaded;
}

}  // namespace

void save_module(ShardedModuleState& model, const fs::path& folder, const Extras& extras) {
  const c10::NoGradGuard no_grad;
  const Mesh& mesh = model.wait_and_reshard("save");
  std::vector<StatePart> parts;
  for (size_t i = 0; i < model.weights().size(); ++i) {
    const Slice& slice = model.slice(i);
    if (!slice.is_here()) continue;
    parts.push_back({slice.piece, StateRole::kWeight, slice.master});
    if (!extras.optimizer_state.contains(i)) continue;
    for (const auto& [key, values] : extras.optimizer_state.at(i)) {
      parts.push_back({slice.piece, StateRole::kWeight, values.flatten()});
      parts.back().piece.name = fmt::format("{}{}/{}", kMomentPrefix, key, slice.piece.name);
    }
  }
  const std::vector<Group> groups = groups_of(model, mesh);

  const fs::path own = own_folder(model, folder);
  const std::vector<int64_t> earlier = checkpoint_steps(own / "checkpoints");
  const int64_t number = largest(groups, earlier.empty() ? 0 : earlier.front()) + 1;
  // Every disk's copy must match the manifest's one checksum.
  const std::string notes =
      all_gather_text(mesh.world, mesh.world.rank() == 0 ? extras.notes : "")[0];

  // No part deletes its earlier save until every part has committed this one.
  std::unique_ptr<Saver> saver;
  const auto save = [&] {
    saver = std::make_unique<Saver>(
        Output(own, mesh.world), mesh, mesh.world,
        Saver::Settings{{{}, {{kNotesName, notes}}, own != folder}, {.keep = 1}});
    saver->save(parts, {.step = number});
  };
  if (own == folder) return save();
  run_on_all<Error>({groups.back()}, save);
  saver->confirm(number);
  saver->wait();
}

Extras load_module(ShardedModuleState& model, const fs::path& folder) {
  const c10::NoGradGuard no_grad;
  const Mesh& mesh = model.wait_and_reshard("load");
  const std::vector<Group> groups = groups_of(model, mesh);
  const fs::path own = own_folder(model, folder);
  // One part may have committed a save that another has not.
  const int64_t number = newest_shared_save(groups, committed_steps(own / "checkpoints"));
  Loaded loaded;
  run_on_all<InputError>(groups, [&] { loaded = read_own_part(model, find_save(own, number)); });
  for (const Communicator* communicator :
       {model.settings().replicas.get(), model.settings().tensor.get()}) {
    if (communicator != nullptr)
      communicator->agree("the newest save in " + folder.string(), std::to_string(loaded.number));
  }
  for (size_t i = 0; i < loaded.weights.size(); ++i)
    model.weights()[i].shard.copy_(loaded.weights[i]);
  model.on_shards_changed();
  return loaded.extras;
}

at::Tensor whole_values(ShardedModuleState& model, size_t weight, const at::Tensor& values) {
  const c10::NoGradGuard no_grad;
  const ShardedModuleState::Weight& entry = model.weights().at(weight);
  at::Tensor whole = values.to(entry.shard.device()).flatten();
  if (model.is_sharded(weight)) whole = model.settings().replicas->all_gather(whole, Wire::kExact);
  whole = whole.view(model.slice(weight).piece.region.shape);
  if (entry.split) {
    whole = model.settings()
                .tensor->all_gather(whole.movedim(*entry.split, 0), Wire::kExact)
                .movedim(0, *entry.split);
  }
  return at::empty(whole.sizes(), whole.scalar_type()).copy_(whole);
}

at::Tensor whole_weight(ShardedModuleState& model, size_t weight) {
  const ShardedModuleState::Weight& entry = model.weights().at(weight);
  return whole_values(model, weight, entry.shard.detach().to(entry.leaf.scalar_type()));
}

}  // namespace farspan

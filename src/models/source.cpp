#include "models/source.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "checkpoint/format/assets.h"
#include "models/initial_values.h"
#include "models/native/config.h"
#include "models/stored_tensor.h"

namespace farspan {
namespace {

using Location = WeightIndex::Location;

bool are_equal(const Location& first, const Location& second) {
  return first.entry.shape == second.entry.shape &&
         same_values(first.entry.shape, std::bind_front(&StoredTensor::read, StoredTensor{first}),
                     std::bind_front(&StoredTensor::read, StoredTensor{second}));
}

// Gives the tensors the engine's names. Those of a tied weight become one.
void rename_tensors(ModelSource& source) {
  std::map<std::string, Location> renamed;
  for (const auto& [stored, location] : source.weights.tensors) {
    const std::optional<std::string> name = source.architecture->name_of_stored(stored);
    if (!name) continue;
    const auto [first, is_new] = renamed.try_emplace(*name, location);
    if (is_new || are_equal(first->second, location)) continue;
    throw InputError("{} holds {} and {}, which differ and are one weight of the model",
                     location.file.string(), first->second.entry.name, stored);
  }
  source.weights.tensors = std::move(renamed);
}

void resolve_tied_head(ModelSource& source) {
  const std::shared_ptr<const Architecture> model = source.architecture;
  auto& tensors = source.weights.tensors;
  if (!model->tied || !tensors.contains(model->head)) return;
  const auto [embedding, only_head] =
      tensors.try_emplace(model->embedding, tensors.at(model->head));
  if (only_head || are_equal(embedding->second, tensors.at(model->head))) {
    tensors.erase(model->head);
    return;
  }
  source.architecture = model->with({model->vocab_size, /*tied=*/false}, source.assets);
  source.warnings.push_back(
      fmt::format("config.json ties {} to the embedding, but the weights hold a different one; "
                  "both are trained, untied",
                  model->head));
}

void check_tensors(const ModelSource& source, const fs::path& folder) {
  TensorShapes shapes = tensor_shapes(*source.architecture);
  for (const std::string& name : source.architecture->transposed)
    std::ranges::reverse(shapes[name]);
  for (const auto& [name, location] : source.weights.tensors) {
    const auto wanted = shapes.find(name);
    if (wanted == shapes.end()) {
      throw InputError("{} holds {}, which is no part of the model that config.json describes",
                       location.file.string(), location.entry.name);
    }
    if (wanted->second != location.entry.shape) {
      throw InputError("{}: {} has shape {}, but config.json makes it {}", location.file.string(),
                       name, location.entry.shape, wanted->second);
    }
    StoredTensor{location}.check_dtype();
  }
  for (const auto& [name, shape] : shapes) {
    if (!source.weights.tensors.contains(name)) {
      throw InputError("the weights in {} lack {}, which config.json calls for", folder.string(),
                       name);
    }
  }
}

ModelSource read_model(const fs::path& folder, const Engines& engines, WeightIndex weights) {
  const fs::path file = folder / kConfigName;
  TensorShapes stored;
  for (const auto& [name, location] : weights.tensors) stored[name] = location.entry.shape;
  const auto architecture = engines.read(read_model_config(folder), file, stored);
  return {architecture, read_assets(folder), std::move(weights), architecture->warnings};
}

}  // namespace

ModelSource ModelSource::tiny(const Engines& engines) {
  return {engines.read(tiny_config(), "tiny"), {{kConfigName, tiny_config()}}};
}

ModelSource ModelSource::open_config(const fs::path& folder, const Engines& engines) {
  return read_model(folder, engines, {});
}

ModelSource ModelSource::open(const fs::path& folder, const Engines& engines) {
  ModelSource source = read_model(folder, engines, WeightIndex::read(folder));
  if (source.weights.tensors.empty()) return source;
  rename_tensors(source);
  resolve_tied_head(source);
  check_tensors(source, folder);
  return source;
}

bool ModelSource::has_weights() const {
  return !weights.tensors.empty() || std::ranges::any_of(overlays, &Overlay::is_whole);
}

uint64_t ModelSource::hash_weights(uint64_t hash) const {
  for (const auto& [name, location] : weights.tensors) hash = StoredTensor{location}.sample(hash);
  for (const Overlay& overlay : overlays) {
    if (!overlay.is_trained)
      hash = hash_text(fmt::format("{}", overlay.scales), mix(hash, overlay.fingerprint));
  }
  return hash;
}

void ModelSource::read(const std::string& name, const Region& region, uint64_t seed,
                       const at::Tensor& values) const {
  const bool in_place = values.is_cpu() && values.scalar_type() == at::kFloat;
  const at::Tensor fp32 = in_place ? values : at::empty({values.numel()}, at::kFloat);
  initial_values(*this, name, region.shape, seed)(region, fp32);
  if (!in_place) values.copy_(fp32);
}

void ModelSource::fill(const std::vector<Slice>& slices, uint64_t seed, Activity& activity) const {
  for (const Slice& slice : slices) {
    const Region& region = slice.piece.region;
    const RegionReader reader = initial_values(*this, slice.piece.name, region.shape, seed);
    slice.master.fill([&](int64_t first, const at::Tensor& values) {
      reader(region.part(first, values.numel()), values);
      activity.tick();
    });
    if (slice.copy.defined()) slice.copy.copy_(slice.master.decoded());
  }
}

}  // namespace farspan

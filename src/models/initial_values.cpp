#include "models/initial_values.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/hash.h"
#include "models/interface/lora.h"
#include "ops/threads.h"

namespace farspan {
namespace {

// A standard normal sample that depends only on the key and the index (Box-Muller).
float normal_at(uint64_t key, int64_t index) {
  const uint64_t bits = mix(key, index);
  const float radius = std::sqrt(-2 * std::log(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
  const float phase = static_cast<float>(bits & 0xffffff) * 0x1p-24F;
  return radius * std::cos(2 * std::numbers::pi_v<float> * phase);
}

float uniform_at(uint64_t key, int64_t index) {
  return static_cast<float>(mix(key, index) >> 40) * 0x1p-23F - 1;
}

RegionReader random_reader(float (*draw)(uint64_t, int64_t), uint64_t key, double scale) {
  return [=](const Region& region, const at::Tensor& out) {
    auto* values = out.data_ptr<float>();
    for_each_shared_run(region, Region::whole(region.shape), [&](const SharedRun& run) {
      for_each_range(run.count, 1 << 14, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          values[run.in_first + i] = static_cast<float>(scale) * draw(key, run.in_second + i);
      });
    });
  };
}

RegionReader constant_reader(float value) {
  return [=](const Region&, const at::Tensor& out) { out.fill_(value); };
}

// A tensor's values before adapters are merged into it. It lacks the rows of tokens added since.
struct Origin {
  Shape shape;
  RegionReader read;
  bool reads_whole = false;  // for any region, and so should be read only once
};

Origin in_overlay(const Overlay& overlay, const std::string& name) {
  return {overlay.shapes.at(name), std::bind_front(overlay.read, name)};
}

at::Tensor read_whole(const Origin& origin) {
  const at::Tensor whole = at::empty(origin.shape, at::kFloat);
  origin.read(Region::whole(origin.shape), whole.flatten());
  return whole;
}

// Rows are added one by one, so that every machine gets the same bits.
at::Tensor mean_row(const at::Tensor& rows) {
  const at::Tensor sum = at::zeros(rows.sizes().slice(1), at::kDouble);
  for (int64_t row = 0; row < rows.size(0); ++row) sum.add_(rows[row]);
  return sum.div_(rows.size(0));
}

// As in peft, B of a new adapter is zero, so that it starts as a no-op.
Origin of_factor(const ModelSource& source, const std::string& name, const Shape& shape,
                 uint64_t seed) {
  for (const Overlay& overlay : source.overlays) {
    if (overlay.is_trained && overlay.shapes.contains(name)) return in_overlay(overlay, name);
  }
  if (name.ends_with(kLoraB)) return {shape, constant_reader(0)};
  return {shape, random_reader(uniform_at, hash_text(name, seed), 1 / std::sqrt(shape[1]))};
}

Origin in_base(const ModelSource& source, const std::string& wanted, const Shape& shape,
               uint64_t seed) {
  const Architecture& model = source.base();
  const std::string name = model.tied && wanted == model.head ? model.embedding : wanted;
  if (!source.weights.tensors.empty()) {
    const StoredTensor stored{source.weights.tensors.at(name), model.transposed.contains(name)};
    return {stored.shape(), std::bind_front(&StoredTensor::read, stored), stored.transposed};
  }
  if (source.required_seed.value_or(seed) != seed) {
    throw InputError(
        "--model was trained on weights that were drawn from --seed {}; give that seed",
        source.required_seed.value_or(seed));
  }
  if (const std::optional<at::Tensor> drawn = model.draw(name, seed))
    return {drawn->sizes().vec(), std::bind_front(copy_region, *drawn)};
  if (shape.size() < 2) return {shape, constant_reader(name.ends_with(".bias") ? 0 : 1)};
  return {shape, random_reader(normal_at, hash_text(name, seed), model.initializer_range)};
}

}  // namespace

RegionReader initial_values(const ModelSource& source, const std::string& name, const Shape& shape,
                            uint64_t seed) {
  if (is_lora_factor(name)) return of_factor(source, name, shape, seed).read;
  const std::string module = module_of(name);
  std::optional<Origin> replaced;
  std::vector<const Overlay*> merged;
  for (const Overlay& overlay : source.overlays) {
    const std::string own = overlay.is_tied && name == source.architecture->head
                                ? source.architecture->embedding
                                : name;
    if (overlay.shapes.contains(own)) {
      replaced = in_overlay(overlay, own);
      merged.clear();
    }
    if (shape.size() == 2 && !overlay.is_trained && overlay.scales.contains(module))
      merged.push_back(&overlay);
  }
  const Origin origin = replaced ? *replaced : in_base(source, name, shape, seed);
  if (origin.shape == shape && merged.empty() && !origin.reads_whole) return origin.read;

  const at::Tensor whole = at::empty(shape, at::kFloat);
  const at::Tensor known = whole.narrow(0, 0, origin.shape[0]);
  origin.read(Region::whole(origin.shape), known.flatten());
  // A new token starts as the mean of the others, so its logit disturbs none of theirs.
  if (origin.shape != shape) whole.slice(0, origin.shape[0]).copy_(mean_row(known));
  for (const Overlay* overlay : merged) {
    const at::Tensor up = read_whole(in_overlay(*overlay, module + kLoraB));
    whole.narrow(0, 0, up.size(0))
        .addmm_(up, read_whole(in_overlay(*overlay, module + kLoraA)), 1,
                overlay->scales.at(module));
  }
  return std::bind_front(copy_region, whole);
}

}  // namespace farspan

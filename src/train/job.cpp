#include "train/job.h"

#include <ATen/ops/tensor.h>
#include "data/cursor.h"

namespace farspan {

int64_t ModelSpec::quantized_parameters() const {
  const std::unique_ptr<ModelWeights> weights = architecture().weights(lora, /*tp=*/1);
  int64_t count = 0;
  for (const Unit& unit : weights->units()) {
    for (const Parameter* parameter : unit.parameters) {
      if (parameter->is_matrix() && BucketKind::of(*parameter, storage).quantized)
        count += parameter->count();
    }
  }
  return count;
}

std::vector<int64_t> take_samples(const Job& job, Progress& progress) {
  if (!job.data) return {};
  const SampleOrder order{job.data->size(), job.run.seed, job.batch.shuffle};
  Cursor cursor{progress.epoch, progress.row};
  std::vector<int64_t> samples = order.take(cursor, job.batch.size);
  progress.epoch = cursor.epoch;
  progress.row = cursor.row;
  return samples;
}

Placement place_layers(const ModelFacts& model, const Layout& layout,
                       const std::vector<int64_t>& counts, const std::optional<SiteSplit>& split) {
  // Matmul work is proportional to the number of weights, which are counted per hidden feature.
  const LayerWidths& widths = model.widths;
  const int64_t layer = 2 * (widths.queries + widths.keys) + 3 * widths.mlp;
  return place_stages({.layers = {0, model.num_layers},
                       .head_cost = static_cast<double>(model.vocab_size) / layer,
                       .stages = layout.pp,
                       .counts = counts,
                       .speeds = layout.stage_speeds},
                      layout, split);
}

void check_division(const Job& job) {
  const Placement& placement = job.parallel.placement;
  const int64_t layers = job.model.architecture().num_layers;
  Division division{.crosses_sites = placement.has_remote_stages(),
                    .recompute = job.parallel.recompute && job.run.trains};
  int64_t next = 0;
  const auto extend_to = [&](int64_t end) {
    division.chunks.push_back({{next, end - next}});
    next = end;
  };
  for (const Interval own : placement.layers) {
    if (own.start > next) extend_to(own.start);
    extend_to(own.start + own.length);
  }
  if (next < layers) extend_to(layers);
  division.chunks.front().starts_model = division.chunks.back().ends_model = true;

  NamedTensors example;
  for (const std::optional<Dataset>& data : {job.data, job.held_out}) {
    const std::optional<Sample> sample = data ? data->first_with_images() : std::nullopt;
    if (!sample || !example.empty()) continue;
    example = job.images.load({{std::ssize(sample->inputs)}, {sample->images}});
    example["input_ids"] = at::tensor(sample->inputs);
  }
  job.model.architecture().check_division(division, example);
}

}  // namespace farspan

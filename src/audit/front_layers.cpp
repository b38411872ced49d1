#include "audit/front_layers.h"

#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include <algorithm>

namespace farspan {
namespace {

constexpr int64_t kTokensAtOnce = 1024;

Chunk checked_chunk(const Architecture& model, int64_t layers) {
  const Chunk front{{0, layers}, /*starts_model=*/true};
  const Chunk rest{
      {layers, model.num_layers - layers}, /*starts_model=*/false, /*ends_model=*/true};
  model.check_division({{front, rest}, /*crosses_sites=*/true}, {});
  return front;
}

}  // namespace

FrontLayers::FrontLayers(const ModelSource& source, int64_t layers, uint64_t seed,
                         const at::TensorOptions& options)
    : chunk_(checked_chunk(*source.architecture, layers)),
      stage_(source.architecture->make_stage({.frozen = true}, alone_,
                                             {.options = options, .is_split = true})),
      model_(stage_->units({chunk_}),
             {.dtype = options.dtype().toScalarType(), .order_check = OrderCheck::kOncePerStep},
             {RankContext(options.device())}) {
  Activity unwatched;
  source.fill(model_.slices(), seed, unwatched);
}

at::Tensor FrontLayers::run(const at::Tensor& ids) {
  const c10::NoGradGuard no_grad;
  const int64_t length = ids.size(1);
  Tensors results;
  for (const at::Tensor& part : ids.split(std::max<int64_t>(1, kTokensAtOnce / length))) {
    MicroBatch batch{.training = false};
    for (int64_t sample = 0; sample < part.size(0); ++sample)
      batch.samples.push_back({sample, length});
    const Tensors hop =
        stage_->forward(model_, chunk_, batch, stage_->inputs_of(part.flatten().contiguous(), {}));
    results.push_back(hop.at(0).to(at::kFloat).view({part.size(0), length, -1}));
  }
  return at::cat(results);
}

}  // namespace farspan

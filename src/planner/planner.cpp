#include "planner/planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace farspan {
namespace {

// Every micro-batch size worth trying: the largest that is of use, and then half of that, and so
// on.
std::vector<int64_t> micro_batch_sizes(const BatchSpec& batch, const Machines& machines,
                                       const Layout& layout) {
  const int64_t most_tokens = most_micro_batch_tokens(machines.gpus);
  const int64_t share = std::ranges::max(layout.portions(batch.size), {}, &Interval::length).length;
  std::vector<int64_t> sizes{std::clamp<int64_t>(most_tokens / batch.seq_len, 1, share)};
  while (sizes.back() > 1) sizes.push_back(sizes.back() / 2);
  return sizes;
}

std::optional<Candidate> best_for(const Layout& layout, Job job, const Machines& machines,
                                  std::optional<int64_t> micro_batch,
                                  const std::vector<int64_t>& stage_layers = {}) {
  job.parallel.layout = layout;
  job.parallel.keep_inputs = machines.ranks_per_host % layout.tp != 0;  // as farspan train does
  job.parallel.placement = place_layers(job.model.architecture(), layout, stage_layers);
  std::optional<Candidate> best;
  for (const bool recompute : {false, true}) {
    for (const int64_t size :
         micro_batch ? std::vector{*micro_batch} : micro_batch_sizes(job.batch, machines, layout)) {
      job.parallel.recompute = recompute;
      job.batch.micro_batch = size;
      const CostEstimate cost = estimate_cost(job, machines);
      // Small matmuls are slower than the cost model knows, so a smaller size must gain something.
      if (cost.fullness() > 1 || (best && cost.seconds > 0.97 * best->cost.seconds)) continue;
      best = {layout, size, recompute, cost};
    }
    if (best && layout.zero < 2) break;
  }
  if (best && (!stage_layers.empty() || !layout.stage_speeds.empty())) {
    for (const Interval layers : job.parallel.placement.layers)
      best->stage_layers.push_back(layers.length);
  }
  return best;
}

// Work follows speed if that fits, and otherwise moves by steps towards following memory.
std::optional<Candidate> best_division(const Layout& layout, const Job& job,
                                       const Machines& machines,
                                       std::optional<int64_t> micro_batch) {
  if (machines.unequal.empty()) return best_for(layout, job, machines, micro_batch);
  for (const double by_memory : {0.0, 0.25, 0.5, 0.75, 1.0}) {
    std::vector<double> weights;
    weights.reserve(machines.unequal.size());
    for (const auto& [memory_bytes, flops] : machines.unequal)
      weights.push_back(std::pow(flops, 1 - by_memory) * std::pow(memory_bytes, by_memory));
    if (auto best = best_for(layout.by_speed(weights), job, machines, micro_batch)) return best;
  }
  return std::nullopt;
}

// Of equally fast ones, the earlier comes first.
std::vector<Candidate> fastest_first(std::vector<Candidate> candidates) {
  std::ranges::stable_sort(candidates, {}, [](const Candidate& one) { return one.cost.seconds; });
  return candidates;
}

// The ways to shard the replicas of a layout: not at all, over all of them, or within a host
// (HSDP).
std::vector<Layout> shardings_of(Layout layout, const Machines& machines) {
  std::vector<Layout> layouts{layout};
  const int replicas = layout.replicas();
  const int in_host = machines.ranks_per_host / layout.tp;
  // A pipeline holds whole weights and gradients all through a step, so only ZeRO-1 helps there.
  for (layout.zero = 1; replicas > 1 && layout.zero <= (layout.pp > 1 ? 1 : 3); ++layout.zero) {
    layouts.push_back(layout);
    if (layout.zero > 1 && in_host > 1 && in_host < replicas && replicas % in_host == 0)
      layouts.emplace_back(layout).shard_ranks = in_host;
  }
  return layouts;
}

}  // namespace

std::vector<Candidate> plan_layouts(const Job& job, const Machines& machines,
                                    std::optional<int64_t> micro_batch) {
  const Architecture& model = job.model.architecture();
  std::vector<Candidate> candidates;  // the simpler first
  for (int tp = 1; tp <= machines.ranks; ++tp) {
    if (machines.ranks % tp != 0 || !model.supports_tp(tp)) continue;
    for (int pp = 1; pp <= std::min<int64_t>(machines.ranks / tp, model.num_layers + 1); ++pp) {
      const Layout unsharded{.ranks = machines.ranks, .tp = tp, .pp = pp};
      if (machines.ranks / tp % pp != 0 || unsharded.replicas() > job.batch.size) continue;
      for (const Layout& layout : shardings_of(unsharded, machines)) {
        if (layout.zero == 3 && job.parallel.wire(TensorKind::kWeights) == Wire::kInt4) continue;
        if (auto best = best_division(layout, job, machines, micro_batch))
          candidates.push_back(*best);
      }
    }
  }
  return fastest_first(std::move(candidates));
}

// The edge's first layers hold activations for every micro-batch in flight, and its last ones for
// only one. So it gets one first layer, and all others at the end.
std::vector<Candidate> plan_splits(const Job& job, const Machines& machines,
                                   std::optional<int64_t> micro_batch) {
  const int64_t layers = job.model.architecture().num_layers;
  std::vector<Candidate> candidates;
  for (int64_t back = 1; back + 1 < layers; ++back) {
    if (auto best = best_for({.ranks = 2, .pp = 2}, job, machines, micro_batch,
                             {1, layers - 1 - back, back}))
      candidates.push_back(*best);
  }
  return fastest_first(std::move(candidates));
}

}  // namespace farspan

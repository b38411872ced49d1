#include "planner/planner.h"

#include <algorithm>
#include <map>
#include <utility>

namespace farspan {
namespace {

// Every micro-batch size worth trying: the largest that is of use, and then half of that, and so
// on.
std::vector<int64_t> micro_batch_sizes(const BatchSpec& batch, const Machines& machines,
                                       int64_t replicas) {
  const int64_t most_tokens = most_micro_batch_tokens(machines.gpus);
  const int64_t share = (batch.size + replicas - 1) / replicas;
  std::vector<int64_t> sizes{std::clamp<int64_t>(most_tokens / batch.seq_len, 1, share)};
  while (sizes.back() > 1) sizes.push_back(sizes.back() / 2);
  return sizes;
}

std::optional<Candidate> best_for(const Layout& layout, Job job, const Machines& machines,
                                  std::optional<int64_t> micro_batch) {
  job.parallel.layout = layout;
  job.parallel.keep_inputs = machines.ranks_per_host % layout.tp != 0;  // as farspan train does
  job.parallel.placement = place_layers(job.model.architecture(), layout);
  std::optional<Candidate> best;
  for (const bool recompute : {false, true}) {
    for (const int64_t size : micro_batch
                                  ? std::vector{*micro_batch}
                                  : micro_batch_sizes(job.batch, machines, layout.replicas())) {
      job.parallel.recompute = recompute;
      job.batch.micro_batch = size;
      const CostEstimate cost = estimate_cost(job, machines);
      // Small matmuls are slower than the cost model knows, so a smaller size must gain something.
      if (cost.peak_bytes() > machines.memory_bytes ||
          (best && cost.seconds > 0.97 * best->cost.seconds))
        continue;
      best = {layout, size, recompute, cost};
    }
    if (best && layout.zero < 2) break;
  }
  return best;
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
  std::multimap<double, Candidate> by_seconds;  // of equally fast layouts, the simpler comes first
  for (int tp = 1; tp <= machines.ranks; ++tp) {
    if (machines.ranks % tp != 0 || !model.supports_tp(tp)) continue;
    for (int pp = 1; pp <= std::min<int64_t>(machines.ranks / tp, model.num_layers + 1); ++pp) {
      const Layout unsharded{.ranks = machines.ranks, .tp = tp, .pp = pp};
      if (machines.ranks / tp % pp != 0 || unsharded.replicas() > job.batch.size) continue;
      for (const Layout& layout : shardings_of(unsharded, machines)) {
        if (layout.zero == 3 && job.parallel.wire(TensorKind::kWeights) == Wire::kInt4) continue;
        if (auto best = best_for(layout, job, machines, micro_batch))
          by_seconds.emplace(best->cost.seconds, *best);
      }
    }
  }
  std::vector<Candidate> candidates;
  candidates.reserve(by_seconds.size());
  for (auto& [seconds, candidate] : by_seconds) candidates.push_back(std::move(candidate));
  return candidates;
}

}  // namespace farspan

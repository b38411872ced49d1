#include "parallel/pipeline/partition.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace farspan {
namespace {

using Counts = std::vector<int64_t>;

int64_t total_of(const Counts& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

Counts evenly(int64_t layers, int stages) {
  Counts counts;
  for (int stage = 0; stage < stages; ++stage) {
    counts.push_back(even_part(layers, stages, stage).length);
  }
  return counts;
}

// Divides `layers` so that the slowest stage is as fast as possible, when the first stage has other
// work worth `extra` layers. Every other stage gets at least one.
Counts balance(int64_t layers, int stages, double extra) {
  if (stages == 1) return {layers};
  const auto slowest = [&](int64_t first) {
    return std::max(extra + static_cast<double>(first),
                    static_cast<double>(even_part(layers - first, stages - 1, 0).length));
  };
  int64_t best = 0;
  for (int64_t first = 1; first <= layers - (stages - 1); ++first) {
    if (slowest(first) < slowest(best)) best = first;
  }
  Counts counts = evenly(layers - best, stages - 1);
  counts.insert(counts.begin(), best);
  return counts;
}

// The same for stages of unequal speed. Each layer goes to the stage that would finish it first.
Counts balance_by_speed(const LayerPlan& plan, double extra) {
  Counts counts(plan.stages, 1);
  if (plan.has_ends) counts[0] = 0;
  const auto finish_time = [&](int stage) {
    return (static_cast<double>(counts[stage] + 1) + (stage == 0 ? extra : 0)) / plan.speeds[stage];
  };
  while (total_of(counts) < plan.layers.length)
    ++counts[std::ranges::min(std::views::iota(0, plan.stages), {}, finish_time)];
  return counts;
}

Counts balanced_counts(const LayerPlan& plan) {
  const int64_t needed = plan.has_ends ? plan.stages - 1 : plan.stages;
  if (plan.layers.length < needed) {
    throw InputError("--pp {} needs {} layers to share out, and this site has {}; lower --pp{}",
                     plan.stages, needed, plan.layers.length,
                     plan.has_ends && !plan.tail ? "" : ", or change --edge-layers");
  }
  const bool is_even = plan.speeds.empty();
  if (!plan.has_ends)
    return is_even ? evenly(plan.layers.length, plan.stages) : balance_by_speed(plan, 0);
  const int64_t tail = plan.tail ? plan.tail->length : 0;
  const double extra = plan.head_cost + static_cast<double>(tail);
  Counts counts =
      is_even ? balance(plan.layers.length, plan.stages, extra) : balance_by_speed(plan, extra);
  if (plan.tail) {
    counts.push_back(tail);
  } else if (plan.stages > 1) {
    // The first stage runs its layers in the last chunk, where activations are kept the shortest
    // time.
    counts.push_back(std::exchange(counts[0], 0));
  }
  return counts;
}

void check_counts(const LayerPlan& plan, const Counts& balanced) {
  const Counts& counts = plan.counts;
  const bool fits = counts.size() == balanced.size() && total_of(counts) == total_of(balanced) &&
                    (!plan.tail || counts.back() == balanced.back());
  if (!fits ||
      std::count(counts.begin() + (plan.has_ends ? 1 : 0), counts.begin() + plan.stages, 0) > 0) {
    throw InputError(
        "--stage-layers {} must share out this site's {} layers as {} does: one count "
        "for each stage{}, and 0 only on the stage that has the data",
        fmt::join(counts, ","), total_of(balanced), fmt::join(balanced, ","),
        std::ssize(balanced) > plan.stages ? ", then the first stage's last layers" : "");
  }
}

}  // namespace

std::vector<Interval> LayerPlan::chunks() const {
  const Counts balanced = balanced_counts(*this);
  if (!counts.empty()) check_counts(*this, balanced);
  std::vector<Interval> result;
  int64_t first = layers.start;
  for (const int64_t count : counts.empty() ? balanced : counts)
    result.push_back({std::exchange(first, first + count), count});
  if (tail) result.back() = *tail;
  return result;
}

}  // namespace farspan

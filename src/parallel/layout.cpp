#include "parallel/layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace farspan {
namespace {

std::vector<int> strided_ranks(int first, int stride, int count) {
  std::vector<int> ranks(count);
  for (int i = 0; i < count; ++i) ranks[i] = first + i * stride;
  return ranks;
}

std::string show_divisors(int number) {
  std::vector<std::string> divisors;
  for (int d = 1; d <= number; ++d) {
    if (number % d == 0) divisors.push_back(std::to_string(d));
  }
  return show_list(divisors, "or");
}

// Divides the samples in proportion to the shares, by the largest remainder method.
std::vector<int64_t> apportion(int64_t samples, const std::vector<double>& shares) {
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  std::vector<int64_t> counts;
  std::vector<double> remainders;
  for (const double share : shares) {
    const double quota = static_cast<double>(samples) * (share / total);
    counts.push_back(static_cast<int64_t>(quota));
    remainders.push_back(quota - std::floor(quota));
  }
  for (int64_t assigned = std::accumulate(counts.begin(), counts.end(), int64_t{0});
       assigned < samples; ++assigned) {
    const auto largest = std::max_element(remainders.begin(), remainders.end());
    ++counts[largest - remainders.begin()];
    *largest -= 1;
  }
  return counts;
}

// In percent of the fastest, to three digits.
std::vector<double> unless_equal(std::vector<double> speeds) {
  constexpr double kMeasurementError = 0.1;
  const auto [slowest, fastest] = std::ranges::minmax(speeds);
  if (slowest >= (1 - kMeasurementError) * fastest) return {};
  for (double& speed : speeds) speed = std::max(1.0, std::round(1000 * speed / fastest)) / 10;
  return speeds;
}

}  // namespace

Layout Layout::by_speed(const std::vector<double>& rank_speeds) const {
  std::vector<double> by_replica(replicas());
  std::vector<double> by_stage(pp);
  for (int first = 0; first < ranks; first += tp) {
    // Tensor-parallel ranks have equal work, and so wait for their slowest.
    const double speed = std::ranges::min(std::span(rank_speeds).subspan(first, tp));
    by_replica[replica_of(first)] += speed;
    by_stage[stage_of(first)] += speed;
  }
  Layout layout = *this;
  layout.shares = unless_equal(by_replica);
  layout.stage_speeds = unless_equal(by_stage);
  return layout;
}

void Layout::check() const {
  if (ranks % tp != 0) {
    throw InputError(
        "--tp {} cannot split {} ranks into whole replicas; choose {}, or change the "
        "number of ranks (--nproc)",
        tp, ranks, show_divisors(ranks));
  }
  if (ranks / tp % pp != 0) {
    throw InputError(
        "--pp {} cannot split {} ranks, with --tp {}, into whole replicas; choose {}, or "
        "change the number of ranks (--nproc)",
        pp, ranks, tp, show_divisors(ranks / tp));
  }
  if (shard_ranks > 0 && zero == 0) {
    throw InputError(
        "--shard-ranks {} has no effect with --zero 0, which shards nothing; add "
        "--zero 1, 2 or 3",
        shard_ranks);
  }
  if (shard_ranks > 0 && replicas() % shard_ranks != 0) {
    throw InputError("--shard-ranks {} cannot split {} replicas evenly; choose {}", shard_ranks,
                     replicas(), show_divisors(replicas()));
  }
  if (!shares.empty() && std::ssize(shares) != replicas()) {
    throw InputError("--shares {} has {} numbers, but the job has {} replicas; give one for each",
                     fmt::join(shares, ","), shares.size(), replicas());
  }
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  if (!std::isfinite(total) || std::ranges::any_of(shares, [](double s) { return s <= 0; })) {
    throw InputError("--shares {} must all be positive numbers, such as 3,1",
                     fmt::join(shares, ","));
  }
}

int Layout::shards() const {
  if (zero == 0) return 1;
  return shard_ranks > 0 ? shard_ranks : replicas();
}

std::vector<int> Layout::tp_group(int rank) const {
  return strided_ranks(rank - rank % tp, 1, tp);
}

std::vector<int> Layout::dp_group(int rank) const {
  return strided_ranks(rank - replica_of(rank) * tp, tp, replicas());
}

std::vector<int> Layout::shard_group(int rank) const {
  return strided_ranks(rank - replica_of(rank) % shards() * tp, tp, shards());
}

std::vector<int> Layout::replicate_group(int rank) const {
  const int stride = shards() * tp;
  return strided_ranks(rank - replica_of(rank) / shards() * stride, stride, replicas() / shards());
}

std::vector<int> Layout::owners(int64_t micro_batches) const {
  // Each micro-batch goes to the replica that would finish it first.
  std::vector<double> load(replicas());
  const auto finish_time = [&](int replica) {
    return (load[replica] + 1) / (shares.empty() ? 1 : shares[replica]);
  };
  const std::vector<int> all = strided_ranks(0, 1, replicas());
  std::vector<int> result(micro_batches);
  for (int& owner : result) {
    owner = *std::ranges::min_element(all, {}, finish_time);
    ++load[owner];
  }
  return result;
}

std::vector<Interval> Layout::portions(int64_t samples) const {
  std::vector<Interval> result;
  int64_t first = 0;
  for (const int64_t count :
       apportion(samples, shares.empty() ? std::vector<double>(replicas(), 1.0) : shares))
    result.push_back({std::exchange(first, first + count), count});
  return result;
}

std::vector<Interval> Layout::slots(int64_t samples, int64_t micro_batch, int replica) const {
  const std::vector<Interval> all = portions(samples);
  const int64_t max_samples = std::ranges::max(all, {}, &Interval::length).length;
  const int64_t count = std::max<int64_t>(1, (max_samples + micro_batch - 1) / micro_batch);
  std::vector<Interval> result;
  for (int64_t slot = 0; slot < count; ++slot) {
    const Interval part = even_part(all[replica].length, count, slot);
    result.push_back({all[replica].start + part.start, part.length});
  }
  return result;
}

}  // namespace farspan

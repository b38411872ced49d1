#include "planner/step_simulator.h"

#include <algorithm>
#include <optional>

namespace farspan {
namespace {

using Horizon = Prefetcher::Horizon;

// Follows ShardedModel's order of gathers and reductions, with times in place of tensors.
class StepReplay {
 public:
  StepReplay(const StepSimulator& simulator, Prefetcher& prefetcher, int64_t slots)
      : spec_(simulator), prefetcher_(prefetcher), arrivals_(simulator.units.size()) {
    outcome_.gathers.resize(simulator.units.size());
    for (int unit = 0; simulator.zero < 3 && unit < std::ssize(arrivals_); ++unit) gather(unit);
    for (int64_t slot = 0; slot < slots; ++slot) run_slot(slot + 1 == slots);
    outcome_.seconds = std::max(clock_, worker_clock_);
  }

  const StepSimulator::Outcome& outcome() const { return outcome_; }

 private:
  void run_slot(bool last) {
    const int blocks = static_cast<int>(arrivals_.size()) - (spec_.tied ? 1 : 2);
    horizon_ = Horizon::kPass;
    for (int unit = 0; unit <= blocks; ++unit) read(unit, false, spec_.units[unit].forward);
    read(spec_.tied ? 0 : blocks + 1, false, spec_.head_forward);
    if (!spec_.tied) reduce(blocks + 1, last);
    horizon_ = last ? Horizon::kPass : Horizon::kNextPass;
    for (int unit = blocks; unit > 0; --unit) {
      read(unit, true, spec_.units[unit].backward);
      reduce(unit, last);
    }
    clock_ += spec_.units[0].backward;
    reduce(0, last);
    prefetcher_.end_pass();
  }

  double queue(double seconds) { return worker_clock_ = std::max(worker_clock_, clock_) + seconds; }

  // Two buckets in three leave the second half of their all-reduce to the next forward.
  double deferred_seconds(int unit) const {
    return spec_.overlaps_all_reduce ? spec_.units[unit].all_reduce / 3 : 0;
  }

  void gather(int unit) {
    if (arrivals_[unit]) return;
    arrivals_[unit] = queue(spec_.units[unit].gather + deferred_seconds(unit));
    ++outcome_.gathers[unit];
  }

  void arrange(std::optional<int> reading) {
    if (spec_.zero < 3) return;
    std::vector<int> wanted = prefetcher_.ahead(horizon_);
    if (reading) wanted.insert(wanted.begin(), *reading);
    for (const int unit : wanted) gather(unit);
    int64_t held = 0;
    for (int unit = 0; unit < std::ssize(arrivals_); ++unit) {
      if (std::ranges::find(wanted, unit) == wanted.end()) arrivals_[unit].reset();
      if (arrivals_[unit]) held += spec_.units[unit].weight_bytes;
    }
    outcome_.peak_gathered_bytes = std::max(outcome_.peak_gathered_bytes, held);
  }

  void read(int unit, bool backward, double seconds) {
    prefetcher_.record({unit, backward}, true);
    arrange(unit);
    clock_ = std::max(clock_, arrivals_[unit].value_or(0));
    if (spec_.overlaps_all_reduce && clock_ < arrivals_.back()) outcome_.previewed.push_back(unit);
    clock_ += seconds;
    arrange(std::nullopt);
  }

  void reduce(int unit, bool last) {
    if (last || spec_.zero >= 2) queue(spec_.units[unit].reduce_scatter);
    if (last) queue(spec_.units[unit].all_reduce - deferred_seconds(unit));
  }

  const StepSimulator& spec_;
  Prefetcher& prefetcher_;
  Horizon horizon_ = Horizon::kPass;
  std::vector<std::optional<double>> arrivals_;  // by unit, while its weights are held
  double clock_ = 0;
  double worker_clock_ = 0;
  StepSimulator::Outcome outcome_;
};

}  // namespace

StepSimulator::Outcome StepSimulator::run() const {
  std::vector<int64_t> bytes;
  bytes.reserve(units.size());
  for (const Unit& unit : units) bytes.push_back(unit.weight_bytes);
  Prefetcher prefetcher(bytes, prefetch_bytes);
  // The first slot of a run prefetches in a guessed order, and so may gather more than later ones.
  const std::vector<int64_t> guessing = StepReplay(*this, prefetcher, 1).outcome().gathers;
  const std::vector<int64_t> knowing = StepReplay(*this, prefetcher, 1).outcome().gathers;
  // Further slots are like the third.
  Outcome outcome = StepReplay(*this, prefetcher, std::min<int64_t>(slots, 3)).outcome();
  for (size_t i = 0; i < units.size(); ++i)
    outcome.extra_gathers.push_back(guessing[i] - knowing[i]);
  if (slots <= 3) return outcome;
  const Outcome shorter = StepReplay(*this, prefetcher, 2).outcome();
  outcome.seconds += (slots - 3) * (outcome.seconds - shorter.seconds);
  for (size_t i = 0; i < units.size(); ++i)
    outcome.gathers[i] += (slots - 3) * (outcome.gathers[i] - shorter.gathers[i]);
  return outcome;
}

}  // namespace farspan

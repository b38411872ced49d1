#include "parallel/token_slots.h"

#include <algorithm>
#include <ranges>

namespace farspan {
namespace {

// Fills each slot in turn, which takes the fewest.
std::vector<Interval> fill_slots(std::span<const int64_t> lengths, Interval samples,
                                 TokenBudget budget) {
  std::vector<Interval> slots;
  int64_t sum = 0;
  int64_t longest = 0;
  for (int64_t sample = samples.start; sample < samples.start + samples.length; ++sample) {
    sum += lengths[sample];
    longest = std::max(longest, lengths[sample]);
    if (slots.empty() ||
        (budget.is_padded ? longest * (slots.back().length + 1) : sum) > budget.tokens) {
      slots.push_back({sample, 0});
      sum = longest = lengths[sample];
    }
    ++slots.back().length;
  }
  return slots;
}

}  // namespace

std::vector<Interval> token_slots(const Layout& layout, std::span<const int64_t> lengths,
                                  TokenBudget budget, int replica) {
  const std::vector<Interval> portions = layout.portions(std::ssize(lengths));
  size_t count = 1;
  for (const Interval portion : portions)
    count = std::max(count, fill_slots(lengths, portion, budget).size());

  const auto fill_with = [&](int64_t tokens) {
    return fill_slots(lengths, portions[replica], {tokens, budget.is_padded});
  };
  // The slots are most even under the smallest budget that needs no more of them.
  const int64_t least = *std::ranges::partition_point(
      std::views::iota(int64_t{0}, budget.tokens + 1),
      [&](int64_t tokens) { return fill_with(tokens).size() > count; });
  std::vector<Interval> slots = fill_with(least);
  slots.resize(count);
  return slots;
}

}  // namespace farspan

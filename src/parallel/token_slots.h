#pragma once

#include <span>
#include <vector>

#include "parallel/layout.h"

namespace farspan {

// How many tokens a replica may run at once.
struct TokenBudget {
  int64_t tokens = 0;
  bool is_padded = false;  // each sample then costs as many as the longest beside it
};

// As Layout::slots(), for samples of the given `lengths`, with as few slots as the budget allows.
// They are as even as they can be. A sample that is over the budget gets a slot of its own.
std::vector<Interval> token_slots(const Layout& layout, std::span<const int64_t> lengths,
                                  TokenBudget budget, int replica);

}  // namespace farspan

#pragma once

#include <functional>

#include "base/console.h"
#include "comm/group.h"
#include "train/job.h"

namespace farspan {

struct RunContext {
  Group job;
  GroupFactory make_group;
  // Called once before the first step. From then on, what it returns gives the number of a signal
  // that has told this rank to stop, or 0.
  std::function<std::function<int()>()> listen_for_stop;
};

// Collective. Trains from the newest checkpoint, or from the start, to the last step, and writes
// the model. Returns 0, or the signal for which the run saved and stopped early.
int run_training(const Job& job, const RunContext& context, Console& console);

}  // namespace farspan

#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "base/console.h"
#include "train/trainer.h"

namespace farspan {

// The model, the data, the layout, memory by purpose and bytes a step.
void show_summary(Console& console, const Job& job, Trainer& trainer);

// The memory that the job needs, by purpose, and the flags that would lower it.
std::string explain_out_of_memory(const Job& job, const std::string& cause);

// A progress bar on a terminal, and a line now and then everywhere.
class ProgressDisplay {
 public:
  ProgressDisplay(Console& console, int64_t first_step, int64_t last_step);
  void show(const StepMetrics& metrics);
  // The fall of the loss, the speed, what would shorten long waits, and the bytes that wires saved.
  void show_totals(const Job& job) const;

 private:
  Console& console_;
  int64_t first_step_;
  int64_t last_step_;
  std::chrono::steady_clock::time_point last_line_ = std::chrono::steady_clock::now();
  // Moving averages.
  double recent_seconds_ = 0;
  double recent_tokens_ = 0;
  std::optional<double> first_loss_;
  StepMetrics totals_;  // with the latest loss, and `step` counting the steps
};

}  // namespace farspan

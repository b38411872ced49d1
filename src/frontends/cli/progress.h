#pragma once

#include <chrono>
#include <optional>

#include "frontends/cli/host.h"
#include "frontends/cli/job_inputs.h"
#include "train/run.h"

namespace farspan {

// Shows a run: its summary, a progress bar on a terminal, a line now and then everywhere, and its
// totals. On rank 0 it also writes options.toml and TensorBoard's events.
class ProgressDisplay final : public RunObserver {
 public:
  // The references must outlive this.
  ProgressDisplay(const JobInputs& inputs, const Job& job, const Group& ranks, Host& host,
                  Console& console)
      : inputs_(inputs),
        job_(job),
        ranks_(ranks),
        host_(host),
        console_(console),
        last_step_(job.run.last_step) {}

  void on_start(const Progress& progress, const StateBytes& memory) override;
  void on_step(const StepMetrics& metrics) override;
  void on_last_step_done() override;

 private:
  const JobInputs& inputs_;
  const Job& job_;
  const Group& ranks_;
  Host& host_;
  Console& console_;
  MetricsSink tensorboard_;
  int64_t first_step_ = 1;
  int64_t shown_step_ = 0;
  int64_t last_step_;
  std::chrono::steady_clock::time_point last_line_ = std::chrono::steady_clock::now();
  // Moving averages.
  double recent_seconds_ = 0;
  double recent_tokens_ = 0;
  std::optional<double> first_loss_;
  StepMetrics totals_;  // with the latest loss, and `step` counting the steps
};

}  // namespace farspan

#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/interface/causal_lm.h"
#include "optim/optimizer.h"
#include "parallel/pipeline/executor.h"
#include "parallel/tensor/sequence.h"
#include "sites/site.h"
#include "train/batch.h"
#include "train/job.h"
#include "train/metrics.h"

namespace farspan {

// What ranks and sites tell each other about saving, with each step's statistics.
struct SaveStatus {
  bool due = false;        // by the clock of any rank
  bool mirroring = false;  // on any rank
  int64_t saved_step = 0;  // the newest that every rank has committed
};

struct StepInput {
  int64_t step = 1;
  int64_t update = 1;  // counts only the steps that were not skipped
  double learning_rate = 0;
  std::vector<int64_t> samples;  // the whole job's, by index; a site without the data has none
  // If set, returns the number of a signal that has told this rank to stop, or 0.
  std::function<int()> stop_signal;
  SaveStatus saves;  // this rank's
  // If set, it is given this site's statistics once the gradient is complete.
  std::function<void(const StepStatistics&)> on_gradient;
  std::function<void()> before_update;  // if set, it is called before any weight changes
  std::vector<int64_t> next_samples;  // of the step after this one, whose images are decoded ahead
};

// It is the same on every rank of a site, except for the step's time. A slow site of a star may
// have skipped ahead, so the step in its metrics may be a later one than was asked for.
struct StepOutcome {
  StepMetrics metrics;
  int signal = 0;          // a stop signal that any rank of this site has had
  bool stops = false;      // any rank of any site has had one
  std::string non_finite;  // if the norm was not finite, the rank and the tensor at fault
  SaveStatus saves;        // the job's
  uint64_t digest = 0;     // see StepStatistics
};

// The memory that a rank holds from step to step.
struct StateBytes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;

  int64_t total() const { return weights + gradients + optimizer; }
};

// One rank's part of the model and of the optimizer, and the steps that it takes with the others.
// The constructor, step() and evaluate() are collective, and across sites may throw PeerLost.
class Trainer {
 public:
  // `job` and `site` must outlive this. The weights are zero until they are loaded or resumed.
  Trainer(const Job& job, const Mesh& mesh, const Site& site);

  // The update may be left to the next pass; see Note [Previews]. Until it has been applied, the
  // model and the optimizer hold the state from before this step.
  StepOutcome step(const StepInput& input);
  // Calls `then` once the last step's update has been applied, which may be at once.
  void when_updated(std::function<void()> then);
  void finish_update() { model_.deferred_update().finish(); }

  // The gradient of each trained weight, and whether the step used it, as a checkpoint has them.
  std::vector<StatePart> gradients() const;
  // Ends a step whose gradients() have been filled from a checkpoint. Returns false if it is
  // skipped.
  bool complete_step(const StepInput& input, const StepStatistics& job);

  // The mean loss of the supervised tokens, at the site that has the data. It changes nothing in
  // the training that follows. Every rank calls `before_pass`, which may throw if all do.
  std::optional<double> evaluate(const std::optional<Dataset>& data,
                                 const std::function<void(int64_t samples)>& before_pass = {});

  // Makes the next step's metrics leave out what has been sent and waited for until now.
  void reset_costs() { take_costs(); }

  Stage& stage() { return *stage_; }
  // Null unless the site is one of many with data.
  Synchronizer* synchronizer() { return synchronizer_.get(); }
  ShardedModel& model() { return model_; }
  const Optimizer& optimizer() const { return optimizer_; }
  StateBytes state_bytes() const;

 private:
  struct Pass {
    StepPlan plan;
    Executor::Result result;
  };

  // Every rank of the site has both.
  struct Totals {
    StepStatistics site;
    StepStatistics job;
  };

  const CodecSpec& codec(TensorKind kind) const { return codecs_[static_cast<size_t>(kind)]; }
  ExecutorSpec executor_spec() const;

  Batch load_batch(const std::optional<Dataset>& data, std::span<const int64_t> samples) const;
  void prefetch_images(const Batch& batch, std::span<const int64_t> next_samples) const;
  Pass run_pass(StepPlan::Kind kind, const Batch& batch, double loss_scale);
  Totals reduce_statistics(const StepInput& input, const Batch& batch, const Pass& pass);
  StepOutcome assess(const StepInput& input, const Batch& batch, const Pass& pass,
                     const Totals& totals) const;
  void update_weights(const StepInput& input, const StepMetrics& metrics);

  StepStatistics take_costs();
  double local_loss(const Pass& pass) const;
  std::string find_non_finite() const;

  const Job& job_;
  const Site& site_;
  Mesh mesh_;
  int64_t step_ = 0;  // the latest
  std::function<void()> after_update_;

  std::array<CodecSpec, 3> codecs_;  // by TensorKind
  TensorParallelGroup tensor_parallel_;
  std::unique_ptr<CausalLm> stage_;
  ShardedModel model_;
  Optimizer optimizer_;
  Executor executor_;
  std::unique_ptr<Synchronizer> synchronizer_;
};

}  // namespace farspan

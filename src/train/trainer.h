#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "model/decoder.h"
#include "optim/optimizer.h"
#include "shard/sharded.h"
#include "train/job.h"
#include "train/metrics.h"

namespace farspan {

struct StepOrder {
  int64_t step = 1;
  int64_t update = 1;  // counts the steps that were not skipped
  double rate = 0;
  std::vector<int64_t> rows;  // the whole job's
  // If set, gives the number of a signal that has told this rank to stop, or 0.
  std::function<int()> stop_signal;
};

// The same on every rank, but for the times.
struct StepOutcome {
  StepMetrics metrics;
  int signal = 0;          // any rank's
  std::string non_finite;  // if the norm was not finite: whose gradient, and of what
};

// One rank's part of the model and the optimizer, and the steps that it takes with the others.
class Trainer {
 public:
  // `job` outlives this. The weights are zero until they are filled or resumed.
  Trainer(const Job& job, const Groups& groups);

  // Collective.
  StepOutcome step(const StepOrder& order);
  // Collective. The mean loss of the supervised tokens. Training goes on as if it had not run.
  double evaluate(const Dataset& data);

  // The next step's metrics leave out what has been sent and waited for until now.
  void forget_costs() { take_costs(); }

  Sharded& model() { return model_; }
  const Decoder& decoder() const { return decoder_; }
  const Optimizer& optimizer() const { return optimizer_; }

 private:
  struct MicroBatch;
  struct Batch;
  enum Purpose : uint8_t { kGradients, kWeights, kActivations, kPurposes };

  Batch load(const Dataset& data, std::span<const int64_t> rows,
             std::optional<uint64_t> random_key) const;
  at::Tensor forward(const MicroBatch& batch, double scale);
  std::vector<double> take_costs();
  std::string blame_non_finite() const;

  const Job& job_;
  at::ScalarType dtype_;
  std::array<Coding, kPurposes> codings_;
  TensorGroup tensor_;
  Decoder decoder_;
  Sharded model_;
  Optimizer optimizer_;
  int64_t activation_bytes_ = 0;
};

}  // namespace farspan

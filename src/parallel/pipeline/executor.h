#pragma once

#include <ATen/ops/scalar_tensor.h>

#include <chrono>
#include <functional>

#include "parallel/pipeline/depth_tuner.h"
#include "parallel/pipeline/objective.h"
#include "parallel/pipeline/stage.h"
#include "parallel/pipeline/stage_channels.h"
#include "parallel/pipeline/step_plan.h"

namespace farspan {

struct ExecutorSpec {
  Layout layout;
  Placement placement;
  CodecSpec activations;                // between the stages of this site
  GatewayFactory make_gateway;          // for hops to stages at another site
  int64_t in_flight_bytes = 0;          // the activation memory that this rank may keep
  std::function<int64_t()> live_bytes;  // measures the memory of all the rank's tensors
};

// Runs one rank's part of a pass over a batch, following a 1F1B schedule. A job without pipeline
// parallelism is a pipeline of one chunk, where the schedule is plain gradient accumulation.
class Executor {
 public:
  struct Result {
    // The sum over this replica's micro-batches, on the first stage. Reading it syncs the device.
    at::Tensor loss = at::scalar_tensor(0, at::kDouble);
    int64_t activation_bytes = 0;  // the most that one forward of one chunk kept for backward
  };

  // Collective. `stage` and `model` must outlive this.
  Executor(Stage& stage, ShardedModel& model, ExecutorSpec spec);

  // Collective. With one stage, the plan has only this replica's micro-batches; in a pipeline it
  // has the whole job's. After a training pass, the model's slices hold the gradients.
  Result run(const StepPlan& plan, Objective& objective);

  DepthTuner& tuner() { return tuner_; }

 private:
  struct Pass;

  PipelineTopology topology() const { return spec_.placement.topology; }
  void post_receives(Pass& pass);
  Tensors receive(Pass& pass, Action action);
  void send(const Pass& pass, Action action, Tensors tensors);
  void forward(Pass& pass, Action action, Tensors inputs);
  void backward(Pass& pass, Action action, const Tensors& gradients);
  Tensors with_gradients(const Tensors& hop) const;
  bool is_probe(const Pass& pass, Action action) const;
  double seconds_when_computed() const;
  double seconds_at(std::chrono::steady_clock::time_point time) const;

  Stage& stage_;
  ShardedModel& model_;
  const Mesh& mesh_;
  ExecutorSpec spec_;
  std::vector<HopTensor> hop_;
  StageChannels channels_;
  DepthTuner tuner_;
  std::chrono::steady_clock::time_point epoch_ = std::chrono::steady_clock::now();
};

}  // namespace farspan

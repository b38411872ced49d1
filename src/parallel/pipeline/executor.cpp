#include "parallel/pipeline/executor.h"

#include <ATen/ops/zeros_like.h>
#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

namespace farspan {

struct Executor::Pass {
  // A chunk's forward whose backward has not run.
  struct InFlight {
    Tensors inputs;  // received from the chunk before, which awaits their gradients
    Tensors outputs;
  };

  const StepPlan& plan;
  Objective& objective;
  std::vector<MicroBatchRoute> routes;
  std::vector<int64_t> own;                               // this replica's micro-batches
  std::array<std::deque<PendingReceive>, 2> receives;     // of activations, and of gradients
  std::map<std::pair<int, int64_t>, InFlight> in_flight;  // by chunk and micro-batch
  Result result;
};

Executor::Executor(Stage& stage, ShardedModel& model, ExecutorSpec spec)
    : stage_(stage),
      model_(model),
      mesh_(model.mesh()),
      spec_(std::move(spec)),
      hop_(stage.hop_tensors()),
      channels_(spec_.placement, spec_.layout, mesh_, {hop_, spec_.activations},
                spec_.make_gateway),
      tuner_(topology(), spec_.placement.replicas) {}

Executor::Result Executor::run(const StepPlan& plan, Objective& objective) {
  const at::AutoGradMode grad_mode(plan.is_training());
  const bool pipelined = spec_.placement.is_pipelined();
  const int stage = spec_.placement.first_stage + spec_.layout.stage_of(mesh_.world.rank());
  const int replica = spec_.layout.replica_of(mesh_.world.rank());
  const int64_t count = std::ssize(plan.micro_batches);
  const std::vector<int> owners =
      pipelined ? spec_.layout.owners(count) : std::vector<int>(count, replica);
  Pass pass{plan, objective};
  for (int64_t micro_batch = 0; micro_batch < count; ++micro_batch) {
    pass.routes.push_back({owners[micro_batch], plan.tokens(micro_batch)});
    if (owners[micro_batch] == replica) pass.own.push_back(micro_batch);
  }
  if (pipelined) {
    post_receives(pass);
    model_.gather_all();
  }

  for (const Action action :
       actions_of(topology(), plan.offsets, stage, pass.own, !plan.is_training())) {
    Tensors received = receive(pass, action);
    const double start = seconds_at(std::chrono::steady_clock::now());
    const bool is_backward = topology().is_backward(action.phase);
    const char* direction = is_backward ? "backward" : "forward";
    mesh_.context.enter(direction);
    const Trace::Span span = mesh_.context.span(
        Trace::kCompute, fmt::format("{} of micro-batch {}", direction, action.micro_batch));
    // The depth changes how the actions of two chunks interleave, but not the order within each.
    model_.set_gradient_source(topology().chunk_of(action.phase));
    if (is_backward) {
      backward(pass, action, received);
    } else {
      forward(pass, action, std::move(received));
    }
    if (pipelined) tuner_.record_compute(action.phase, seconds_when_computed() - start);
  }

  // Replicas may have run different numbers of micro-batches, so gradients are reduced only now.
  if (pipelined && plan.is_training()) model_.backward({}, {}, /*last=*/true);
  channels_.finish();
  return pass.result;
}

void Executor::forward(Pass& pass, Action action, Tensors inputs) {
  const Chunk chunk = spec_.placement.chunk(action.phase);
  const MicroBatch batch{pass.plan.step, pass.plan.is_training(),
                         pass.plan.micro_batches[action.micro_batch]};
  const auto activation_bytes = [&] { return spec_.live_bytes() - model_.transient_bytes(); };
  const int64_t before = activation_bytes();

  for (at::Tensor& input : inputs) input = input.detach();
  const Tensors leaves = with_gradients(inputs);
  for (const at::Tensor& leaf : leaves) leaf.requires_grad_(batch.training);
  Tensors outputs =
      stage_.forward(model_, chunk, batch,
                     chunk.starts_model ? pass.objective.inputs(action.micro_batch) : inputs);
  if (chunk.ends_model) {
    outputs = {pass.objective.loss(action.micro_batch, outputs)};
    pass.result.loss = pass.result.loss.add(outputs[0].detach());
  } else {
    send(pass, action, outputs);
    outputs = with_gradients(outputs);
  }
  if (!batch.training) return;

  pass.in_flight[{action.phase, action.micro_batch}] = {leaves, std::move(outputs)};
  const int64_t kept = activation_bytes() - before;
  pass.result.activation_bytes = std::max(pass.result.activation_bytes, kept);
  if (!chunk.ends_model) {
    const int64_t fitting = spec_.in_flight_bytes / std::max<int64_t>(1, kept);
    tuner_.record_in_flight_limit(static_cast<double>(std::max<int64_t>(1, fitting)) *
                                  spec_.layout.replicas());
  }
}

void Executor::backward(Pass& pass, Action action, const Tensors& gradients) {
  const auto [inputs, outputs] = std::move(
      pass.in_flight.extract({topology().chunk_of(action.phase), action.micro_batch}).mapped());
  const bool last = !spec_.placement.is_pipelined() && action.micro_batch == pass.own.back();
  model_.backward(outputs, gradients, last);
  if (inputs.empty()) return;
  Tensors input_gradients;
  for (const at::Tensor& input : inputs)
    input_gradients.push_back(input.grad().defined() ? input.grad() : at::zeros_like(input));
  send(pass, action, std::move(input_gradients));
}

// All receives are posted at the start of the pass, so no sender ever waits for its receiver.
void Executor::post_receives(Pass& pass) {
  for (const int64_t micro_batch : pass.own) {
    const int64_t tokens =
        even_part(pass.plan.tokens(micro_batch), mesh_.tp.size(), mesh_.tp.rank()).length;
    pass.receives[0].push_back(channels_.in(false).expect(tokens));
    if (pass.plan.is_training()) pass.receives[1].push_back(channels_.in(true).expect(tokens));
  }
  channels_.start_gateways(pass.routes, pass.plan.is_training());
}

// Returns nothing for an action that starts from the data or from the loss.
Tensors Executor::receive(Pass& pass, Action action) {
  if (action.phase == 0 || action.phase == topology().chunks()) return {};
  const bool backward = topology().is_backward(action.phase);
  mesh_.context.enter(fmt::format("wait for the {} of micro-batch {} from stage {}",
                                  backward ? "gradient" : "activation", action.micro_batch,
                                  topology().stage_of(action.phase - 1)));
  const StallTimer stall(mesh_.context);
  const Activity::Waiting waiting = mesh_.context.waiting();
  std::deque<PendingReceive>& queue = pass.receives[backward ? 1 : 0];
  const Received received = queue.front().get();
  queue.pop_front();
  if (is_probe(pass, action)) tuner_.record_arrival(action.phase - 1, seconds_at(received.time));
  return received.open();
}

void Executor::send(const Pass& pass, Action action, Tensors tensors) {
  if (is_probe(pass, action)) tuner_.record_departure(action.phase, seconds_when_computed());
  for (at::Tensor& values : tensors) values = values.detach();
  channels_.out(topology().is_backward(action.phase)).send(std::move(tensors));
}

Tensors Executor::with_gradients(const Tensors& hop) const {
  Tensors tensors;
  for (size_t i = 0; i < hop.size(); ++i) {
    if (!hop_.at(i).is_exact) tensors.push_back(hop[i]);
  }
  return tensors;
}

// Only the first activation and the last gradient are timed. The others queue behind micro-batches
// in flight, so a deep pipeline would mistake its own queue for a slow link, and grow deeper still.
bool Executor::is_probe(const Pass& pass, Action action) const {
  const int64_t last = std::ssize(pass.plan.micro_batches) - 1;
  return mesh_.tp.rank() == 0 &&
         action.micro_batch == (topology().is_backward(action.phase) ? last : 0);
}

// The tuner must time the GPU, and not the launches.
double Executor::seconds_when_computed() const {
  StreamEvent(mesh_.context.device()).synchronize();
  return seconds_at(std::chrono::steady_clock::now());
}

double Executor::seconds_at(std::chrono::steady_clock::time_point time) const {
  return std::chrono::duration<double>(time - epoch_).count();
}

}  // namespace farspan

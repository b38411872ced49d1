#include "train/trainer.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/text.h"
#include "comm/collectives.h"
#include "ops/kernels.h"
#include "optim/norm.h"
#include "runtime/tensor_memory.h"
#include "train/next_token_objective.h"

namespace farspan {
namespace {

std::array<CodecSpec, 3> make_codecs(const Job& job, c10::Device device) {
  std::array<CodecSpec, 3> codecs;
  for (size_t kind = 0; kind < codecs.size(); ++kind) {
    codecs[kind] = {job.parallel.wires[kind], std::make_shared<WireStats>(),
                    /*by_token=*/kind == static_cast<size_t>(TensorKind::kActivations)};
    Kernels::on(device).check_wire(codecs[kind].wire);
  }
  return codecs;
}

StorageSpec checked_storage(const Job& job, c10::Device device) {
  const StorageSpec& storage = job.model.storage;
  if (storage.compact_state || storage.quantization != StorageFormat::kPlain)
    Kernels::on(device).check_storage();
  return storage;
}

std::unique_ptr<CausalLm> make_stage(const Job& job, TensorParallelGroup& group, const Site& site) {
  const c10::Device device = site.context().device();
  return job.model.architecture().make_stage(job.model.lora, group,
                                             {.options = at::dtype(job.model.dtype).device(device),
                                              .recompute = job.parallel.recompute,
                                              .seed = site.dropout_seed(job.run.seed),
                                              .is_split = job.parallel.is_pipelined()});
}

// Each token's loss is divided by the job's count of supervised tokens. Gradients then only ever
// need to be added, over micro-batches, replicas and sites alike.
double mean_scale(const Batch& batch) {
  return batch.supervised_tokens() > 0 ? 1.0 / batch.supervised_tokens() : 0.0;
}

bool is_skipped(const StepStatistics& job) {
  return job.supervised == 0 || !std::isfinite(job.grad_norm.value_or(0));
}

// Any launch may block behind a collective of NCCL that another rank has not joined, so such a rank
// counts as waiting all through a pass. Its ticks show that it is advancing.
std::optional<Activity::Waiting> waiting_if_on_nccl(const Mesh& mesh) {
  if (!mesh.dp.is_nccl_backed() && !mesh.tp.is_nccl_backed()) return std::nullopt;
  return std::optional<Activity::Waiting>(std::in_place, *mesh.context.activity());
}

}  // namespace

Trainer::Trainer(const Job& job, const Mesh& mesh, const Site& site)
    : job_(job),
      site_(site),
      mesh_(mesh),
      codecs_(make_codecs(job, mesh.context.device())),
      // A recomputed block's inputs are short-lived, so keeping them costs next to nothing.
      tensor_parallel_(mesh, {.activations = codec(TensorKind::kActivations),
                              .overlap = job.parallel.overlap,
                              .keep_inputs = job.parallel.keep_inputs || job.parallel.recompute,
                              .round_tokens = job.parallel.sizes.round_tokens,
                              .logit_tokens = job.parallel.sizes.logit_tokens}),
      stage_(make_stage(job, tensor_parallel_, site)),
      model_(stage_->units(
                 job.parallel.placement.chunks_of(job.parallel.layout.stage_of(mesh.world.rank()))),
             {.zero = job.parallel.layout.zero,
              .gradients = codec(TensorKind::kGradients),
              .weights = codec(TensorKind::kWeights),
              .dtype = job.model.dtype,
              .storage = checked_storage(job, mesh.context.device()),
              .bucket_bytes = job.parallel.sizes.bucket_bytes,
              .splits_units = job.parallel.sizes.splits_units,
              .prefetch_bytes = job.parallel.prefetch_bytes,
              .order_check = OrderCheck::kOncePerStep,
              .cadence = job.parallel.is_pipelined() ? Cadence::kPerStep : Cadence::kPerMicroBatch,
              // Only the GPU knows when NCCL has finished, so no update can be deferred until then.
              // A coordinator needs the whole gradient before the step ends.
              .splits_all_reduce = !job.parallel.is_pipelined() && !mesh.dp.is_nccl_backed() &&
                                   site.save_mode() != SaveMode::kAtCoordinator,
              .posts_ahead = job.parallel.overlap},
             mesh),
      optimizer_(model_, job.update.optimizer),
      executor_(*stage_, model_, executor_spec()),
      synchronizer_(site.synchronizer(model_, codecs_)) {}

ExecutorSpec Trainer::executor_spec() const {
  const c10::Device device = mesh_.context.device();
  const int64_t memory =
      tensor_memory::capacity(device) / (device.is_cpu() ? mesh_.world.ranks_on_own_host() : 1);
  return {.layout = job_.parallel.layout,
          .placement = job_.parallel.placement,
          .activations = codec(TensorKind::kActivations),
          .make_gateway = site_.gateways(codec(TensorKind::kActivations).stats),
          .in_flight_bytes = job_.parallel.in_flight_bytes.value_or(memory / 4),
          .live_bytes = [device] { return tensor_memory::live_bytes(device); }};
}

StepOutcome Trainer::step(const StepInput& input) {
  const auto start = std::chrono::steady_clock::now();
  step_ = input.step;
  mesh_.context.set_step(step_);

  const Batch batch = load_batch(job_.data, input.samples);
  prefetch_images(batch, input.next_samples);
  const auto waiting = waiting_if_on_nccl(mesh_);
  if (synchronizer_)
    synchronizer_->begin_step(std::ssize(input.samples), batch.supervised_tokens());
  const Pass pass = run_pass(StepPlan::Kind::kTraining, batch, mean_scale(batch));
  const Totals totals = reduce_statistics(input, batch, pass);
  StepOutcome outcome = assess(input, batch, pass, totals);
  update_weights(input, outcome.metrics);
  if (synchronizer_) outcome.metrics.step = synchronizer_->end_step(input.step);

  outcome.metrics.seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return outcome;
}

Batch Trainer::load_batch(const std::optional<Dataset>& data,
                          std::span<const int64_t> samples) const {
  return data ? Batch(job_, job_.parallel.layout.replica_of(mesh_.world.rank()), *data, samples)
              : Batch();
}

void Trainer::prefetch_images(const Batch& batch, std::span<const int64_t> next_samples) const {
  if (!job_.images.prefetch || job_.parallel.layout.stage_of(mesh_.world.rank()) != 0) return;
  std::vector<ImageBatch> batches = batch.own_images();
  std::ranges::move(load_batch(job_.data, next_samples).own_images(), std::back_inserter(batches));
  job_.images.prefetch(batches);
}

// The forward of every micro-batch; in training, also the backward and the gradient reduction.
Trainer::Pass Trainer::run_pass(StepPlan::Kind kind, const Batch& batch, double loss_scale) {
  StepPlan proposal{kind, step_, {}, batch.micro_batches()};
  if (job_.data) proposal.offsets = executor_.tuner().offsets(std::ssize(proposal.micro_batches));
  Pass pass{site_.share_plan(std::move(proposal))};
  NextTokenObjective objective(*stage_, model_, batch, job_.images, loss_scale);
  pass.result = executor_.run(pass.plan, objective);
  return pass;
}

// One all-gather within the site, and one message to the other site.
Trainer::Totals Trainer::reduce_statistics(const StepInput& input, const Batch& batch,
                                           const Pass& pass) {
  const double norm_type = job_.update.norm_type;
  const auto pooled =
      synchronizer_ ? synchronizer_->pool_gradients(local_loss(pass)) : std::nullopt;
  const double norm = pooled ? 0 : local_norm(model_, norm_type);
  StepStatistics own = take_costs();
  own.grad_norm = norm;
  own.loss = local_loss(pass);
  own.supervised = batch.supervised_tokens() > 0 ? 1 : 0;
  own.stop_signal = input.stop_signal ? input.stop_signal() : 0;
  own.save_due = input.saves.due ? 1 : 0;
  own.mirroring = input.saves.mirroring ? 1 : 0;
  own.saved_step = input.saves.saved_step;
  own.activation_bytes = pass.result.activation_bytes;
  model_.start_gradient_gathers();

  Totals totals{.site = combine_over_ranks(model_, std::move(own), norm_type)};
  if (input.on_gradient) input.on_gradient(totals.site);
  totals.job = site_.combine_over_sites(totals.site, norm_type);
  if (pooled) {
    totals.job.grad_norm = pooled->norm;
    totals.job.supervised = pooled->supervised ? 1 : 0;
  }

  executor_.tuner().update(totals.job.pipeline);
  return totals;
}

// Decides whether the step's update is skipped, and fills in its metrics.
StepOutcome Trainer::assess(const StepInput& input, const Batch& batch, const Pass& pass,
                            const Totals& totals) const {
  StepOutcome outcome{.metrics = metrics_of(totals.job),
                      .signal = static_cast<int>(totals.site.stop_signal.value_or(0)),
                      .stops = totals.job.stop_signal != 0,
                      .saves = {totals.job.save_due > 0, totals.job.mirroring > 0,
                                std::llround(totals.job.saved_step.value_or(0))},
                      .digest = totals.job.digest};
  StepMetrics& metrics = outcome.metrics;
  metrics.step = input.step;
  metrics.lr = input.learning_rate;
  metrics.tokens = batch.supervised_tokens();
  metrics.input_tokens = batch.input_tokens();
  metrics.loss = metrics.tokens > 0 ? totals.site.loss.value_or(0) : NAN;
  metrics.skipped = is_skipped(totals.job);
  if (job_.parallel.is_pipelined()) {
    // The plan has the whole job's micro-batches, even at a site without the data.
    const int64_t count = std::ssize(pass.plan.micro_batches);
    metrics.in_flight = std::min(pass.plan.offsets.back() + 1, count);
    metrics.input_tokens = 0;
    for (int64_t micro_batch = 0; micro_batch < count; ++micro_batch)
      metrics.input_tokens += pass.plan.tokens(micro_batch);
  }
  if (job_.parallel.placement.has_remote_stages()) {
    const StepMetrics own = metrics_of(totals.site);
    metrics.site_peak_bytes = own.peak_bytes;
    metrics.site_state_bytes = own.state_bytes;
  }
  if (!std::isfinite(metrics.grad_norm)) outcome.non_finite = find_non_finite();
  return outcome;
}

void Trainer::update_weights(const StepInput& input, const StepMetrics& metrics) {
  const OptimizerStep step{input.learning_rate, clip_factor(metrics.grad_norm, job_.update.clip),
                           input.update};
  const auto preview = [this, step](const Slice& slice) {
    const Trace::Span span = mesh_.context.span(Trace::kCompute, "preview");
    optimizer_.preview(step, slice);
  };
  const auto apply = [this, step, skipped = metrics.skipped, before = input.before_update] {
    if (before) before();
    mesh_.context.enter("update");
    const Trace::Span span = mesh_.context.span(Trace::kCompute, "update");
    if (!skipped) optimizer_.step(step);
    model_.clear_gradients();
    if (after_update_) std::exchange(after_update_, nullptr)();
  };
  model_.deferred_update().start({preview, apply});
  if (metrics.skipped || !job_.parallel.overlap) finish_update();
}

void Trainer::when_updated(std::function<void()> then) {
  if (model_.deferred_update().is_pending()) {
    after_update_ = std::move(then);
  } else {
    then();
  }
}

std::vector<StatePart> Trainer::gradients() const {
  std::vector<StatePart> parts;
  for (const Slice& slice : model_.slices()) {
    if (!slice.gradient.defined()) continue;
    Piece piece = slice.piece;
    piece.name.insert(0, kGradientPrefix);
    parts.push_back({piece, StateRole::kWeight, slice.gradient});
    // The native decoder uses every weight in every step. A vision tower rests without images.
    if (job_.model.architecture().engine == Engine::kNative) continue;
    piece.name += "/uses";
    piece.region = Region::whole({1});
    parts.push_back({piece, StateRole::kWeight, slice.uses.view({1})});
  }
  return parts;
}

bool Trainer::complete_step(const StepInput& input, const StepStatistics& job) {
  for (const Slice& slice : model_.slices()) {
    if (slice.gradient.defined() && job_.model.architecture().engine == Engine::kNative)
      slice.uses.fill_(1);
  }
  update_weights(input, {.grad_norm = job.grad_norm.value_or(0), .skipped = is_skipped(job)});
  return !is_skipped(job);
}

std::optional<double> Trainer::evaluate(const std::optional<Dataset>& data,
                                        const std::function<void(int64_t)>& before_pass) {
  finish_update();
  const int64_t at_once = job_.batch.micro_batch * job_.parallel.layout.replicas();
  int64_t per_pass = job_.batch.budget ? std::max(at_once, job_.batch.size) : at_once;
  if (job_.parallel.is_pipelined()) per_pass = job_.batch.size;
  double loss = 0;
  int64_t supervised = 0;
  StepPlan::Kind kind = StepPlan::Kind::kEvaluation;
  for (int64_t first = 0; kind != StepPlan::Kind::kLastEvaluation; first += per_pass) {
    std::vector<int64_t> samples(data ? std::min(per_pass, data->size() - first) : 0);
    std::iota(samples.begin(), samples.end(), first);
    if (before_pass) before_pass(first);
    if (data && first + per_pass >= data->size()) kind = StepPlan::Kind::kLastEvaluation;

    const Batch batch = load_batch(data, samples);
    prefetch_images(batch, {});
    const auto waiting = waiting_if_on_nccl(mesh_);
    const Pass pass = run_pass(kind, batch, 1);
    kind = pass.plan.kind;  // a site without the data learns from the plan when to stop
    loss += local_loss(pass);
    supervised += batch.supervised_tokens();
  }
  model_.wait_and_reshard();

  double total = 0;
  for (const std::vector<double>& theirs : all_gather_numbers(mesh_.world, {loss}))
    total += theirs[0];
  site_.barrier();
  reset_costs();
  return data ? std::optional(total / supervised) : std::nullopt;
}

// Every tensor-parallel rank computes the same loss, so only the first counts it.
double Trainer::local_loss(const Pass& pass) const {
  return mesh_.tp.rank() == 0 ? pass.result.loss.item<double>() : 0;
}

StateBytes Trainer::state_bytes() const {
  const ShardedModel::PersistentBytes buckets = model_.persistent_bytes();
  return {buckets.weights, buckets.gradients, optimizer_.state_bytes()};
}

// Returns this rank's costs since the last call.
StepStatistics Trainer::take_costs() {
  TransferCounters& counters = mesh_.context.counters();
  StepStatistics costs{.wait_seconds = counters.wait_nanoseconds.exchange(0) * 1e-9,
                       .sent_bytes = counters.sent_bytes.exchange(0),
                       .saved_bytes = counters.saved_bytes.exchange(0),
                       .peak_bytes = tensor_memory::take_peak_bytes(mesh_.context.device()),
                       .state_bytes = state_bytes().total(),
                       .pipeline = executor_.tuner().take_timings()};
  for (size_t kind = 0; kind < codecs_.size(); ++kind) {
    WireStats& stats = *codecs_[kind].stats;
    const SquaredError sums = stats.take();
    costs.wires[kind] = {sums.error, sums.signal, stats.sent_bytes.exchange(0)};
  }
  return costs;
}

std::string Trainer::find_non_finite() const {
  const std::vector<std::string> all =
      all_gather_text(mesh_.world, model_.non_finite_gradient().value_or(""));
  std::vector<std::string> names;
  std::vector<int> ranks;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].empty()) continue;
    names.push_back(all[rank]);
    ranks.push_back(static_cast<int>(rank));
  }
  if (!names.empty()) return show_by_rank(names, ranks);
  if (synchronizer_) return "every rank's is finite at this site; see the coordinator's log";
  return job_.parallel.placement.has_remote_stages()
             ? "every rank's is finite at this site; see the other site's log"
             : "each rank's is finite, but their sum or its norm overflows";
}

}  // namespace farspan

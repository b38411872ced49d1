#include "train/trainer.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/hash.h"
#include "base/text.h"
#include "comm/collectives.h"
#include "optim/norm.h"
#include "train/tensor_memory.h"

namespace farspan {
namespace {

// What each rank sends along with its part of the norm. Pairs of error and signal follow.
enum Rider : uint8_t { kWait, kSent, kSaved, kPeak, kState, kKept, kLoss, kSignal, kErrors };

constexpr std::array kErrorFields = {"grad_wire_error", "weight_wire_error",
                                     "activation_wire_error"};

Coding coding_of(const std::string& wire) {
  return {parse_wire(wire), std::make_shared<ErrorTally>()};
}

int64_t from_megabytes(double megabytes) {
  return std::llround(megabytes * 1e6);
}

double sum_of(const std::vector<std::vector<double>>& ranks, size_t column) {
  double sum = 0;
  for (const std::vector<double>& rank : ranks) sum += rank[column];
  return sum;
}

double largest_of(const std::vector<std::vector<double>>& ranks, size_t column) {
  double largest = 0;
  for (const std::vector<double>& rank : ranks) largest = std::max(largest, rank[column]);
  return largest;
}

void add_costs(StepMetrics& metrics, const std::vector<std::vector<double>>& ranks) {
  metrics.wait_seconds = largest_of(ranks, kWait);
  metrics.sent_bytes = std::llround(largest_of(ranks, kSent));
  metrics.saved_bytes = std::llround(largest_of(ranks, kSaved));
  metrics.peak_bytes = std::llround(largest_of(ranks, kPeak));
  metrics.state_bytes = std::llround(largest_of(ranks, kState));
  metrics.activation_bytes = std::llround(largest_of(ranks, kKept));
  for (size_t i = 0; i < kErrorFields.size(); ++i) {
    const double signal = sum_of(ranks, kErrors + 2 * i + 1);
    if (signal == 0) continue;
    metrics.wire_errors[kErrorFields[i]] = std::sqrt(sum_of(ranks, kErrors + 2 * i) / signal);
  }
}

}  // namespace

struct Trainer::MicroBatch {
  at::Tensor tokens;
  at::Tensor targets;
  Packing packing;
};

struct Trainer::Batch {
  std::vector<MicroBatch> slots;  // this replica's
  int64_t supervised = 0;         // of the whole job
  int64_t inputs = 0;
};

Trainer::Trainer(const Job& job, const Groups& groups)
    : job_(job),
      dtype_(job.options.dtype == "bf16" ? at::kBFloat16 : at::kFloat),
      codings_{coding_of(job.options.grad_wire), coding_of(job.options.weight_wire),
               coding_of(job.options.activation_wire)},
      // A recomputed block's inputs are short-lived, so keeping them costs next to nothing.
      tensor_(groups.tensor, {.activations = codings_[kActivations],
                              .overlap = !job.options.no_overlap,
                              .keep_inputs = job.options.keep_inputs || job.options.recompute}),
      decoder_(job.model.config, tensor_),
      model_(decoder_.weights().units(),
             {.zero = job.layout.zero,
              .gradients = codings_[kGradients],
              .weights = codings_[kWeights],
              .dtype = dtype_,
              .bucket_bytes = from_megabytes(job.options.bucket_mb),
              .prefetch_bytes = from_megabytes(job.options.prefetch_mb),
              .lockstep = true},
             groups),
      optimizer_(model_, {.kind = job.options.optimizer == "sgd" ? OptimizerSettings::Kind::kSgd
                                                                 : OptimizerSettings::Kind::kAdamW,
                          .weight_decay = job.options.weight_decay}) {}

// Every rank reads all rows, which costs less than a round trip to agree on the count of tokens.
Trainer::Batch Trainer::load(const Dataset& data, std::span<const int64_t> rows,
                             std::optional<uint64_t> random_key) const {
  Batch batch;
  std::vector<Row> all;
  for (const int64_t index : rows) {
    const Row& row = all.emplace_back(data.row(index));
    batch.inputs += std::ssize(row.inputs);
    batch.supervised += std::ssize(row.targets) - std::ranges::count(row.targets, kIgnored);
  }
  const int replica = job_.layout.replica_of(model_.groups().job.rank());
  for (const Interval slot :
       job_.layout.slots(std::ssize(all), job_.options.micro_batch, replica)) {
    std::vector<int64_t> tokens;
    std::vector<int64_t> targets;
    std::vector<int64_t> lengths;
    std::vector<uint64_t> keys;
    const auto add = [&](const Row& row, int64_t place) {
      tokens.insert(tokens.end(), row.inputs.begin(), row.inputs.end());
      targets.insert(targets.end(), row.targets.begin(), row.targets.end());
      lengths.push_back(std::ssize(row.inputs));
      if (random_key) keys.push_back(mix(*random_key, place));
    };
    for (int64_t place = slot.start; place < slot.start + slot.length; ++place) {
      if (!all[place].inputs.empty()) add(all[place], place);
    }
    // An empty slot runs one unsupervised token, and so takes part in every transfer.
    if (tokens.empty()) add({{0}, {kIgnored}}, 0);
    batch.slots.push_back({at::tensor(tokens), at::tensor(targets),
                           Packing(decoder_.config(), lengths, keys, dtype_)});
  }
  return batch;
}

at::Tensor Trainer::forward(const MicroBatch& batch, double scale) {
  const auto run = [&](int unit, const at::Tensor& input, Backward backward, auto function) {
    return model_.run(
        unit, {input}, [function](const Tensors& in) { return Tensors{function(in[0])}; },
        backward)[0];
  };
  at::Tensor hidden = run(DecoderWeights::kEmbeddingUnit, batch.tokens, Backward::kNeedsNothing,
                          [&](const at::Tensor& tokens) { return decoder_.embedding(tokens); });
  const Backward blocks = job_.options.recompute ? Backward::kRecomputes : Backward::kReadsWeights;
  for (int64_t layer = 0; layer < decoder_.config().layers; ++layer) {
    hidden = run(DecoderWeights::block_unit(layer), hidden, blocks,
                 [this, layer, &batch](const at::Tensor& input) {
                   return decoder_.block(layer, input, batch.packing);
                 });
  }
  return run(decoder_.weights().head_unit(), hidden, Backward::kNeedsNothing,
             [&](const at::Tensor& input) { return decoder_.loss(input, batch.targets, scale); });
}

// This rank's riders, but for the loss and the signal. The counters start again.
std::vector<double> Trainer::take_costs() {
  Meter& meter = *model_.groups().job.meter();
  const Bucket::Footprint lasting = model_.footprint();
  std::vector<double> riders(kErrors);
  riders[kWait] = meter.wait_nanoseconds.exchange(0) * 1e-9;
  riders[kSent] = meter.sent_bytes.exchange(0);
  riders[kSaved] = meter.saved_bytes.exchange(0);
  riders[kPeak] = tensor_memory::take_peak_bytes();
  riders[kState] = lasting.weights + lasting.gradients + optimizer_.moment_bytes();
  riders[kKept] = std::exchange(activation_bytes_, 0);
  for (const Coding& coding : codings_) {
    const SquaredError sums = coding.tally->take();
    riders.insert(riders.end(), {sums.error, sums.signal});
  }
  return riders;
}

std::string Trainer::blame_non_finite() const {
  const std::vector<std::string> all =
      all_gather_text(model_.groups().job, model_.non_finite_gradient().value_or(""));
  std::vector<std::string> names;
  std::vector<int> ranks;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].empty()) continue;
    names.push_back(all[rank]);
    ranks.push_back(static_cast<int>(rank));
  }
  return names.empty() ? "each rank's is finite, but their sum or its norm overflows"
                       : show_by_rank(names, ranks);
}

StepOutcome Trainer::step(const StepOrder& order) {
  const auto start = std::chrono::steady_clock::now();
  const Groups& groups = model_.groups();
  Meter& meter = *groups.job.meter();
  meter.step = order.step;

  const Batch batch =
      load(job_.data, order.rows, mix(hash_text("dropout", job_.options.seed), order.step));
  const double scale = batch.supervised > 0 ? 1.0 / batch.supervised : 0.0;
  double loss = 0;
  for (const MicroBatch& slot : batch.slots) {
    meter.enter("forward");
    const int64_t before = tensor_memory::live_bytes() - model_.transient_bytes();
    const at::Tensor part = forward(slot, scale);
    activation_bytes_ = std::max(activation_bytes_,
                                 tensor_memory::live_bytes() - model_.transient_bytes() - before);
    loss += part.item<double>();
    meter.enter("backward");
    model_.backward(part, &slot == &batch.slots.back());
  }

  std::vector<double> riders = take_costs();
  riders[kLoss] = groups.tensor.rank() == 0 ? loss : 0;
  riders[kSignal] = order.stop_signal ? order.stop_signal() : 0;
  const GlobalNorm gathered = global_norm(model_, job_.options.norm_type, riders);

  StepOutcome outcome{{.step = order.step,
                       .loss = batch.supervised > 0 ? sum_of(gathered.riders, kLoss) : NAN,
                       .grad_norm = gathered.norm,
                       .lr = order.rate,
                       .tokens = batch.supervised,
                       .input_tokens = batch.inputs,
                       .skipped = batch.supervised == 0 || !std::isfinite(gathered.norm)},
                      static_cast<int>(largest_of(gathered.riders, kSignal))};
  add_costs(outcome.metrics, gathered.riders);
  if (!std::isfinite(gathered.norm)) outcome.non_finite = blame_non_finite();
  meter.enter("update");
  if (!outcome.metrics.skipped) {
    optimizer_.step(order.rate, clip_factor(gathered.norm, job_.options.clip), order.update);
  }
  model_.clear_gradients();
  outcome.metrics.seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return outcome;
}

double Trainer::evaluate(const Dataset& data) {
  const c10::NoGradGuard no_grad;
  const Groups& groups = model_.groups();
  groups.job.meter()->enter("evaluate");
  double loss = 0;
  int64_t supervised = 0;
  const int64_t at_once = job_.options.micro_batch * job_.layout.replicas();
  for (int64_t first = 0; first < data.size(); first += at_once) {
    std::vector<int64_t> rows(std::min(at_once, data.size() - first));
    std::iota(rows.begin(), rows.end(), first);
    const Batch batch = load(data, rows, std::nullopt);
    for (const MicroBatch& slot : batch.slots) loss += forward(slot, 1).item<double>();
    supervised += batch.supervised;
  }
  const auto all = all_gather_numbers(groups.job, {groups.tensor.rank() == 0 ? loss : 0});
  model_.rest();
  forget_costs();
  return sum_of(all, 0) / supervised;
}

}  // namespace farspan

#include "planner/cost_model.h"

#include <cmath>
#include <utility>

#include "comm/packing.h"
#include "parallel/pipeline/depth_tuner.h"
#include "parallel/tensor/vocabulary.h"
#include "planner/step_simulator.h"
#include "planner/traffic.h"
#include "planner/unit_size.h"

namespace farspan {
namespace {

// Fitted on the bench job for a CPU; those for a GPU are estimates from its memory bandwidth.
constexpr double kMatmulEfficiency = 0.8;
constexpr double kLinkEfficiency = 0.9;
constexpr double kTensorParallelSlowdown = 1.2;  // of matmuls that are cut into rounds
constexpr double kAttentionSlowdown = 1.5;       // per FLOP, compared with a matmul
constexpr double kUpdateFlops[] = {400, 6000};   // per weight, on a CPU and on a GPU
constexpr double kDecodeFlops[] = {30, 500};     // per quantized weight, likewise
constexpr double kFlopsPerSentByte = 150;        // what sending costs a CPU
constexpr double kOverlappedShare = 0.6;         // of a tensor-parallel layer's compute

// Covers what the model leaves out: padding, step statistics and the gradients of replicated norms.
constexpr double kUncountedBytes = 1.01;

// For the ranks of one replica.
class CostModel {
 public:
  CostModel(const Job& job, const Machines& machines, int replica)
      : job_(job),
        parallel_(job.parallel),
        batch_(job.batch),
        model_(job.model.architecture()),
        layout_(job.parallel.layout),
        machines_(machines),
        placement_(job.parallel.placement),
        replica_(replica),
        weights_(model_.weights(job.model.lora, layout_.tp)) {
    for (const Unit& unit : joined(weights_->units())) sizes_.push_back(UnitSize::of(unit, job));
    const std::vector<Interval> slots = layout_.slots(batch_.size, batch_.micro_batch, replica);
    slots_ = std::ssize(slots);
    const int64_t samples = slots.back().start + slots.back().length - slots.front().start;
    tokens_ = std::max(1.0, static_cast<double>(samples) * batch_.seq_len / slots_);
  }

  CostEstimate run() const {
    const StepSimulator simulator = make_simulator();
    std::vector<int64_t> offsets;
    StepSimulator::Outcome simulated;
    if (!parallel_.is_pipelined()) simulated = simulator.run();
    if (layout_.pp > 1 && !placement_.has_remote_stages())
      simulated.seconds = pipeline_seconds(simulator, offsets);
    CostEstimate worst;
    double sent = 0;
    double most_sent = 0;
    double tail = 0;
    for (int stage = 0; stage < layout_.pp; ++stage) {
      // On equal machines, the stages between the second and the last are like the second.
      if (machines_.unequal.empty() && stage > 1 && stage + 1 < layout_.pp) continue;
      const auto [room, flops] = machine_of(stage);
      const std::vector<int> units = units_of(stage);
      CostEstimate own = memory(stage, in_flight(stage, offsets), units, simulated);
      own.room_bytes = room;
      if (own.fullness() > worst.fullness()) worst = own;
      const double own_sent = bytes_per_step(layout_, traffic(units, simulated));
      sent = std::max(sent, own_sent);
      most_sent = std::max(most_sent, own_sent + first_step_surplus(units, simulated));
      double seconds = machines_.gpus ? 0 : own_sent * kFlopsPerSentByte / flops;
      for (const int unit : units) {
        seconds += sizes_[unit].trainable_values / layout_.shards() *
                   kUpdateFlops[machines_.gpus ? 1 : 0] / flops;
        if (parallel_.is_pipelined())
          seconds += simulator.units[unit].gather + simulator.units[unit].reduce_scatter +
                     simulator.units[unit].all_reduce;
      }
      tail = std::max(tail, seconds);
    }
    worst.sent_bytes = sent;
    worst.most_sent_bytes = most_sent * kUncountedBytes;
    worst.seconds = tail + simulated.seconds;
    return worst;
  }

 private:
  // The least of the tensor-parallel ranks that run a stage.
  Machines::Rank machine_of(int stage) const {
    Machines::Rank least{INFINITY, INFINITY};
    for (const int rank : layout_.tp_group(stage * layout_.stage_ranks() + replica_ * layout_.tp)) {
      least.memory_bytes = std::min(least.memory_bytes, machines_.of(rank).memory_bytes);
      least.flops = std::min(least.flops, machines_.of(rank).flops);
    }
    return least;
  }

  double value_bytes() const { return job_.model.dtype == at::kBFloat16 ? 2 : 4; }

  // Counts all that comes before the first layer as the embedding.
  std::vector<Unit> joined(std::vector<Unit> units) const {
    const auto layers = units.begin() + weights_->layer_unit(0);
    for (auto unit = units.begin() + 1; unit != layers; ++unit)
      std::ranges::copy(unit->parameters, std::back_inserter(units[0].parameters));
    units.erase(units.begin() + 1, layers);
    return units;
  }

  std::vector<int> units_of(int stage) const {
    const std::vector<Unit> units = joined(weights_->units_of(placement_.chunks_of(stage)));
    std::vector<int> held;
    for (int unit = 0; unit < std::ssize(units); ++unit) {
      if (!units[unit].parameters.empty()) held.push_back(unit);
    }
    return held;
  }

  bool is_block(int unit) const { return unit >= 1 && unit <= model_.num_layers; }
  double hidden_wire_bytes() const {
    const int64_t rounds = TensorParallelSpec{.round_tokens = parallel_.sizes.round_tokens}.rounds(
        std::llround(tokens_) / layout_.tp);
    const int64_t messages = layout_.tp > 1 ? layout_.tp * rounds : 1;
    const int64_t tokens = std::llround(std::ceil(tokens_ / messages));
    return messages * payload_bytes({activation_wire_, /*holds_tokens=*/true}, job_.model.dtype,
                                    {tokens, model_.hidden_size});
  }
  bool keeps_inputs() const {
    return parallel_.keep_inputs || parallel_.recompute || job_.model.lora.rank > 0;
  }

  TrafficFacts traffic(const std::vector<int>& units,
                       const StepSimulator::Outcome& simulated) const {
    TrafficFacts facts{.activation_bytes = slots_ * hidden_wire_bytes(),
                       .slots = slots_,
                       .recompute = parallel_.recompute,
                       .keep_inputs = keeps_inputs(),
                       .pipelined = parallel_.is_pipelined(),
                       .gathered_bytes = 0};
    for (const int unit : units) {
      facts.layers += is_block(unit) ? 1 : 0;
      facts.gradient_bytes += sizes_[unit].gradient_wire_bytes;
      *facts.gathered_bytes += sizes_[unit].weight_wire_bytes *
                               (simulated.gathers.empty() ? 1 : simulated.gathers[unit]);
    }
    return facts;
  }

  double first_step_surplus(const std::vector<int>& units,
                            const StepSimulator::Outcome& simulated) const {
    double bytes = 0;
    for (const int unit : units) {
      const UnitSize& size = sizes_[unit];
      // Before there is a copy to change, the weights are gathered exactly.
      if (policy_.sends_changes)
        bytes += size.trainable_values * value_bytes() - size.weight_wire_bytes;
      if (!simulated.extra_gathers.empty())
        bytes += size.weight_wire_bytes * simulated.extra_gathers[unit];
    }
    return std::max(0.0, bytes * (layout_.shards() - 1) / layout_.shards());
  }

  // The bytes per token that one block keeps for backward, over all tensor-parallel ranks.
  double kept_bytes() const {
    const LayerWidths& widths = model_.widths;
    const double mlp = widths.mlp * (widths.is_gated ? 3 : 2);
    const double heads = 2.0 * (widths.queries + widths.keys);
    const double scores = widths.keeps_scores ? 2.25 * widths.heads * batch_.seq_len : 0;
    const double inputs = model_.hidden_size * (parallel_.keep_inputs ? 2.0 + 2 * layout_.tp : 4.0);
    return (inputs + heads + mlp + scores) * value_bytes();
  }

  // Micro-batches whose activations a stage holds at once, as a mean over its layers. The first
  // stage holds only one of its last chunk.
  double in_flight(int stage, const std::vector<int64_t>& offsets) const {
    const auto count = static_cast<double>(std::min(
        slots_, offsets.empty() ? placement_.topology.stages + 1
                                : offsets[offsets.size() - 1 - stage] - offsets[stage] + 1));
    if (stage + placement_.first_stage > 0) return count;
    if (offsets.empty()) return 1;
    const auto front = static_cast<double>(placement_.layers.front().length);
    return 1 + (count - 1) * front /
                   std::max(1.0, front + static_cast<double>(placement_.layers.back().length));
  }

  double activation_bytes(int stage, double in_flight, const std::vector<int>& units) const {
    const double layers = std::ranges::count_if(units, [&](int unit) { return is_block(unit); });

    const double kept = parallel_.recompute
                            ? in_flight * layers * model_.hidden_size * value_bytes() + kept_bytes()
                            : in_flight * layers * kept_bytes();
    const double logits = stage + placement_.first_stage > 0
                              ? 0
                              : std::min<double>(tokens_, parallel_.sizes.logit_tokens) *
                                    model_.vocab_size / layout_.tp * (layout_.tp > 1 ? 2 : 1) *
                                    value_bytes();
    const double working =
        tokens_ * value_bytes() * (3.0 * model_.widths.mlp / layout_.tp + 2.0 * model_.hidden_size);
    return tokens_ * kept / layout_.tp + std::max(logits, working);
  }

  // Adds the fp32 gradients that do not persist, given the bytes of all and of the largest unit's.
  void add_gradient_sums(double all, double largest, CostEstimate& own) const {
    if (policy_.keeps_whole_gradient) return;
    const bool is_compact = policy_.has_compact_state();
    if (parallel_.is_pipelined() || (slots_ > 1 && !policy_.reduces_every_backward)) {
      (is_compact ? own.accumulator_bytes : own.transient_bytes) += all;
      return;
    }
    if (is_compact && slots_ > 1) own.accumulator_bytes += all / policy_.shards;
    // By the time that several gradients wait for the link, backward has freed as much.
    own.transient_bytes += (layout_.replicas() > 1 ? 2 : 1) * largest;
  }

  CostEstimate memory(int stage, double in_flight, const std::vector<int>& units,
                      const StepSimulator::Outcome& simulated) const {
    UnitSize all;
    double largest = 0;  // in trainable values
    double most_decoded = 0;
    for (const int unit : units) {
      all += sizes_[unit];
      largest = std::max(largest, sizes_[unit].trainable_values);
      most_decoded = std::max(most_decoded, sizes_[unit].quantized_values);
    }
    CostEstimate own{.weight_bytes = all.weight_bytes,
                     .gradient_bytes = all.gradient_bytes,
                     .optimizer_bytes = all.optimizer_bytes,
                     .activation_bytes = activation_bytes(stage, in_flight, units),
                     .transient_bytes = most_decoded * value_bytes()};
    add_gradient_sums(4 * all.trainable_values, 4 * largest, own);
    if (!policy_.keeps_whole_weights)
      own.transient_bytes +=
          parallel_.is_pipelined() ? all.gathered_bytes : simulated.peak_gathered_bytes;
    for (const int unit : simulated.previewed)
      own.transient_bytes +=
          policy_.separates_masters[kMatrices] ? 0 : 4 * sizes_[unit].trainable_values;
    const double bucket_bytes = parallel_.sizes.splits_units
                                    ? std::min<double>(4 * largest, parallel_.sizes.bucket_bytes)
                                    : 4 * largest;
    if (layout_.replicas() > 1) own.transient_bytes += 2 * bucket_bytes;
    return own;
  }

  // For a gather or a reduce-scatter of `bytes` among `ranks`, while all such groups do the same.
  double transfer_seconds(double bytes, const std::vector<int>& ranks) const {
    const double count = std::ssize(ranks);
    const double local_ranks =
        std::ranges::count_if(ranks, [&](int rank) { return rank < machines_.ranks_per_host; });
    const double across = bytes * (1 - local_ranks / count) * machines_.ranks_per_host /
                          local_ranks / (kLinkEfficiency * machines_.link);
    return bytes * (1 - 1 / local_ranks) / machines_.inside_host +
           (local_ranks < count && bytes > 0 ? across + machines_.latency : 0);
  }

  // The time of some compute that also transfers hidden states among the tensor-parallel ranks.
  double tensor_parallel_seconds(double flops, int transfers_of_hidden) const {
    const double compute = (layout_.tp > 1 ? kTensorParallelSlowdown : 1) * flops * tokens_ /
                           (kMatmulEfficiency * flops_);
    const double transfers =
        transfers_of_hidden * transfer_seconds(hidden_wire_bytes(), layout_.tp_group(0));
    return compute + std::max(transfers - kOverlappedShare * compute, transfers / 4);
  }

  StepSimulator make_simulator() const {
    const double passes =
        job_.model.lora.rank > 0 ? 1 : 2;  // matmuls in backward per matmul in forward
    const double attention =
        kAttentionSlowdown * 2 * batch_.seq_len * model_.widths.queries / layout_.tp;
    const double head_flops =
        2.0 * even_part(model_.vocab_size, layout_.tp, 0).length * model_.hidden_size;
    StepSimulator simulator{.tied = model_.tied,
                            .head_forward = tensor_parallel_seconds(head_flops * (1 + passes), 2),
                            .zero = layout_.shards() > 1 ? layout_.zero : 0,
                            .prefetch_bytes = parallel_.prefetch_bytes,
                            .slots = slots_,
                            .overlaps_all_reduce = parallel_.overlap && layout_.shards() == 1 &&
                                                   policy_.keeps_whole_gradient};
    for (int unit = 0; unit < std::ssize(sizes_); ++unit) {
      const UnitSize& size = sizes_[unit];
      const double matmul_flops = 2 * size.matrix_values;
      const double forward = is_block(unit) ? tensor_parallel_seconds(matmul_flops + attention, 4)
                                            : tensor_parallel_seconds(0, 1);
      const double backward = is_block(unit)
                                  ? tensor_parallel_seconds(passes * matmul_flops + 2.5 * attention,
                                                            keeps_inputs() ? 4 : 6)
                                  : 0;
      const double decode = size.quantized_values * kDecodeFlops[machines_.gpus ? 1 : 0] / flops_;
      simulator.units.push_back(
          {std::llround(size.gathered_bytes), decode + forward,
           decode + backward + (parallel_.recompute || !is_block(unit) ? forward : 0),
           transfer_seconds(size.weight_wire_bytes, layout_.shard_group(0)),
           transfer_seconds(size.gradient_wire_bytes, layout_.shard_group(0)),
           2 * transfer_seconds(size.gradient_wire_bytes / layout_.shards(),
                                layout_.replicate_group(0))});
    }
    return simulator;
  }

  double pipeline_seconds(const StepSimulator& simulator, std::vector<int64_t>& offsets) const {
    const PipelineTopology topology = placement_.topology;
    const auto micros = [](double seconds) {
      return std::max<int64_t>(1, std::llround(seconds * 1e6));
    };
    const bool crosses = layout_.ranks > machines_.ranks_per_host;
    const double senders = std::min(layout_.stage_ranks(), machines_.ranks_per_host);
    const double hop_seconds = hidden_wire_bytes() / layout_.tp /
                               (crosses ? machines_.link / senders : machines_.inside_host);
    PhaseCosts costs;
    for (int phase = 0; phase < topology.phases(); ++phase) {
      const StepSimulator::Unit& block = simulator.units[1];
      const int64_t layers = placement_.layers[topology.chunk_of(phase)].length;
      const double seconds =
          layers * (topology.is_backward(phase) ? block.backward : block.forward) +
          (phase + 1 == topology.chunks() ? simulator.head_forward : 0);
      costs.compute.push_back(
          micros(seconds * flops_ / machine_of(topology.stage_of(phase)).flops));
      costs.transit.push_back(phase + 1 == topology.chunks()
                                  ? 0
                                  : micros(hop_seconds + (crosses ? machines_.latency : 0)));
    }
    const std::vector<int> one_each(topology.stages, 1);
    const int64_t replayed = std::min<int64_t>(slots_, 4 * topology.stages);
    const PhaseCosts planned = with_margins(topology, costs);
    offsets =
        warmup_offsets(topology, planned,
                       choose_depth(topology, one_each, replayed, planned, 4 * topology.stages));
    const Schedule schedule = assign_micro_batches(topology, offsets, one_each, replayed);
    // Once the pipeline is full, each further micro-batch takes what the slowest stage does.
    std::vector<int64_t> stages(topology.stages);
    for (int phase = 0; phase < topology.phases(); ++phase)
      stages[topology.stage_of(phase)] += costs.compute[phase];
    const double total = 1e-6 * (simulate(topology, schedule, costs).value_or(0) +
                                 (slots_ - replayed) * std::ranges::max(stages));
    // A stage's link carries an activation and a gradient of each micro-batch.
    return std::max(total, (2 * slots_ + 1) * hop_seconds);
  }

  const Job& job_;
  const ParallelSpec& parallel_;
  const BatchSpec& batch_;
  const Architecture& model_;
  const Layout& layout_;
  const Machines& machines_;
  const Placement& placement_;
  int replica_;
  double flops_ = machine_of(0).flops;      // at which the simulator's units run
  StoragePolicy policy_ = policy_of(job_);  // of trainable weights
  Wire activation_wire_ = parallel_.wire(TensorKind::kActivations);
  std::unique_ptr<ModelWeights> weights_;
  std::vector<UnitSize> sizes_;
  int64_t slots_ = 1;
  double tokens_ = 0;  // per accumulation step
};

}  // namespace

CostEstimate estimate_cost(const Job& job, const Machines& machines) {
  CostEstimate all = CostModel(job, machines, 0).run();
  for (int replica = 1; !machines.unequal.empty() && replica < job.parallel.layout.replicas();
       ++replica) {
    CostEstimate other = CostModel(job, machines, replica).run();
    if (other.fullness() > all.fullness()) std::swap(all, other);
    all.sent_bytes = std::max(all.sent_bytes, other.sent_bytes);
    all.most_sent_bytes = std::max(all.most_sent_bytes, other.most_sent_bytes);
    all.seconds = std::max(all.seconds, other.seconds);
  }
  return all;
}

}  // namespace farspan

#include "frontends/cli/summary.h"

#include <ATen/Parallel.h>
#include <fmt/ranges.h>

#include <set>

#include "base/text.h"
#include "planner/cost_model.h"

namespace farspan {
namespace {

std::string describe_model(const Job& job) {
  const ModelSource& source = job.model.source;
  return fmt::format(
      "{}: {} parameters in {}{}", job.model.name,
      show_count(count_parameters(job.model.architecture())),
      counted(job.model.architecture().num_layers, "layer"),
      !source.has_weights()
          ? fmt::format("; no weights given, so initialised from --seed {}", job.run.seed)
          : "");
}

std::string describe_data(const Job& job) {
  const auto [batch, micro_batch, seq_len, shuffle, budget] = job.batch;
  const int64_t micro_batches = job.parallel.is_pipelined()
                                    ? (batch + micro_batch - 1) / micro_batch
                                    : std::ssize(job.parallel.layout.slots(batch, micro_batch, 0));
  const std::string division =
      budget ? fmt::format(", in micro-batches of about {} tokens", budget->tokens)
             : fmt::format(", in {} micro-batches", micro_batches);
  return fmt::format("{} of up to {} tokens; {} of {}{}",
                     job.data ? counted(job.data->size(), "sample") : "the edge's samples", seq_len,
                     counted(job.run.last_step, "step"), counted(batch, "sample"),
                     micro_batches > 1 ? division : "");
}

std::string describe_layout(const JobInputs& inputs, const Group& ranks) {
  const Layout& layout = inputs.layout;
  std::set<int> hosts;
  for (const Group::Member& member : ranks.members()) hosts.insert(member.host);
  std::string text =
      fmt::format("{} on {}: {}", counted(layout.ranks, "rank"), counted(std::ssize(hosts), "host"),
                  counted(layout.replicas(), "replica"));
  if (layout.tp > 1) text += fmt::format(" of {} tensor-parallel ranks", layout.tp);
  if (layout.pp > 1) text += fmt::format(" in {} pipeline stages", layout.pp);
  if (layout.zero > 0) {
    text += fmt::format(", ZeRO-{} in {}", layout.zero, counted(layout.shards(), "shard"));
  }
  if (!layout.shares.empty()) text += fmt::format(", shares {}", fmt::join(layout.shares, ":"));
  return text + fmt::format("; {} on {} with {} per rank", inputs.options.dtype,
                            inputs.options.device, counted(at::get_num_threads(), "thread"));
}

std::string describe_layers(const Job& job, Wire link_wire) {
  std::vector<std::string> parts;
  for (const Interval layers : job.parallel.placement.layers) {
    const int stage = static_cast<int>(parts.size()) % job.parallel.layout.pp;
    const std::string span =
        layers.length == 1 ? fmt::format("{}", layers.start)
                           : fmt::format("{}-{}", layers.start, layers.start + layers.length - 1);
    parts.push_back(layers.length == 0 ? "" : fmt::format("{} on stage {}", span, stage));
  }
  std::erase(parts, "");
  std::string text = fmt::to_string(fmt::join(parts, ", "));
  const Placement& placement = job.parallel.placement;
  if (!placement.has_remote_stages()) return text;
  return text +
         fmt::format(
             "; the rest at the {} ({}, {}), over {} activations", job.data ? "cloud" : "edge",
             counted(placement.topology.stages - job.parallel.layout.pp, "stage"),
             counted(job.data ? placement.replicas.back() : placement.replicas.front(), "replica"),
             wire_name(link_wire));
}

std::string describe_wires(const Job& job) {
  const ParallelSpec& parallel = job.parallel;
  std::vector<std::string> wires;
  const auto add = [&](bool used, TensorKind kind, const char* name) {
    if (used) wires.push_back(fmt::format("{} {}", wire_name(parallel.wire(kind)), name));
  };
  add(parallel.layout.replicas() > 1, TensorKind::kGradients, "gradients");
  add(parallel.layout.shards() > 1, TensorKind::kWeights, "weights");
  add(parallel.layout.tp > 1 || parallel.is_pipelined(), TensorKind::kActivations, "activations");
  Job unquantized = job;
  unquantized.parallel.wires.fill(Wire::kExact);
  const double bytes = estimate_cost(job).most_sent_bytes;
  const double exact = estimate_cost(unquantized).most_sent_bytes;
  return fmt::format("{}: up to {} per rank per step{}", fmt::join(wires, ", "), show_bytes(bytes),
                     bytes < exact ? fmt::format(" (exact: {})", show_bytes(exact)) : "");
}

std::string describe_storage(const Job& job, const std::string& quantize) {
  const ModelSpec& model = job.model;
  std::vector<std::string> parts;
  if (!quantize.empty())
    parts.push_back(fmt::format("{} frozen parameters in {}",
                                show_count(model.quantized_parameters()), quantize));
  if (model.storage.compact_state) {
    parts.push_back(fmt::format(
        "trained matrices in {}, with fp8 gradients{}",
        model.dtype == at::kBFloat16 ? "bf16 and an 8-bit correction" : "fp32",
        job.update.optimizer.kind == OptimizerSpec::Kind::kAdamW ? " and 8-bit moments" : ""));
  }
  return fmt::to_string(fmt::join(parts, "; "));
}

std::string describe_memory(const Job& job, const StateBytes& memory) {
  std::string text =
      fmt::format("{} per rank, plus activations: weights {}, gradients {}, optimizer state {}",
                  show_bytes(memory.total()), show_bytes(memory.weights),
                  show_bytes(memory.gradients), show_bytes(memory.optimizer));
  if (!job.model.storage.compact_state) return text;
  if (const double bytes = estimate_cost(job).accumulator_bytes; bytes > 0)
    text += fmt::format("; during a step, fp32 accumulators for its micro-batches take {} more",
                        show_bytes(bytes));
  return text;
}

}  // namespace

void show_summary(Console& console, const JobInputs& inputs, const Job& job, const Group& ranks,
                  const StateBytes& memory) {
  const auto line = [&](const char* topic, const std::string& text) {
    console.say(fmt::format("{:<8}{}", topic, text));
  };
  line("model", describe_model(job));
  line("engine", engine_name(job.model.architecture().engine));
  if (const LoraConfig& lora = job.model.lora; lora.rank > 0) {
    line("LoRA", fmt::format("{} trainable parameters: rank {}, alpha {}, on {}",
                             show_count(job.model.trained_parameters()), lora.rank, lora.alpha,
                             inputs.options.lora_targets));
  }
  if (!job.model.lora.frozen_parts.empty()) {
    line("frozen", fmt::format("{}, which leaves {} trainable parameters", inputs.options.freeze,
                               show_count(job.model.trained_parameters())));
  }
  if (!inputs.rounds.empty()) line("sites", inputs.rounds);
  if (inputs.options.command == Command::kCoordinator) {
    line("memory", fmt::format("{}, plus each site's update", show_bytes(memory.total())));
    return;
  }
  line("data", describe_data(job));
  if (job.held_out) line("eval", counted(job.held_out->size(), "held-out sample"));
  line("layout", describe_layout(inputs, ranks));
  if (job.parallel.is_pipelined()) line("layers", describe_layers(job, inputs.order.wire));
  if (const std::string text = describe_storage(job, inputs.options.quantize); !text.empty())
    line("storage", text);
  line("memory", describe_memory(job, memory));
  if (ranks.size() > 1 || (job.data && job.parallel.is_pipelined()))
    line("wires", describe_wires(job));
}

}  // namespace farspan

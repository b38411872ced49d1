#include "frontends/cli/job_inputs.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "checkpoint/format/folders.h"
#include "frontends/cli/trainable.h"
#include "parallel/sizes.h"

namespace farspan {
namespace {

constexpr int64_t kDefaultSeqLen = 512;
constexpr int64_t kDefaultMicroBatchTokens = most_micro_batch_tokens(/*on_gpus=*/false);
constexpr int64_t kMicroBatchesPerStage = 8;

void choose_wires(Options& options, const Layout& layout, std::vector<std::string>& warnings) {
  const auto choose = [&](std::string& wire, const char* flag, TensorKind kind, bool has_effect,
                          const char* needs) {
    const std::string_view implied = wire_name(wire_for(options.wire, kind));
    if (wire.empty()) wire = implied;
    if (wire != implied && wire != "exact" && !has_effect &&
        options.command != Command::kCoordinator) {
      warnings.push_back(fmt::format("{} {} has no effect without {}", flag, wire, needs));
    }
  };
  if (!options.join.empty() && layout.ranks == 1 && options.wire != "exact") {
    warnings.emplace_back(
        "--wire is for the ranks of one site, and has no effect here; the coordinator chooses the "
        "wire between the sites");
  }
  choose(options.grad_wire, "--grad-wire", TensorKind::kGradients, layout.replicas() > 1,
         "a second replica");
  choose(options.weight_wire, "--weight-wire", TensorKind::kWeights, layout.shards() > 1,
         "--zero 1, 2 or 3 on several replicas");
  if (options.weight_wire == "int4" && layout.zero == 3) {
    throw InputError(
        "--weight-wire int4 sends changes to a whole copy of the weights, which --zero 3 does not "
        "keep; choose --zero 1 or 2, or --weight-wire int8");
  }
  choose(options.activation_wire, "--activation-wire", TensorKind::kActivations,
         layout.tp > 1 || layout.pp > 1 || !options.cloud.empty() ||
             options.command == Command::kAudit,
         "--tp, --pp or --cloud");
}

// A pipeline counts samples, because it needs enough micro-batches to fill it however short they
// are.
void use_default_micro_batch(Options& options, const Layout& layout) {
  const int64_t stages = layout.pp + (options.cloud.empty() ? 0 : 1);
  if (stages == 1) {
    options.micro_batch_tokens = kDefaultMicroBatchTokens;
    return;
  }
  const int64_t to_fill = options.batch / (kMicroBatchesPerStage * stages * layout.replicas());
  options.micro_batch =
      std::max<int64_t>(1, std::min(kDefaultMicroBatchTokens / options.seq_len, to_fill));
}

void choose_micro_batch(Options& options, const Layout& layout, const ModelFacts& model,
                        std::vector<std::string>& warnings) {
  const bool drops = model.drops_by_micro_batch ||
                     (model.engine == Engine::kTransformers && options.lora_dropout > 0);
  if (!drops || options.command != Command::kTrain) {
    if (options.micro_batch == 0) use_default_micro_batch(options, layout);
  } else if (options.micro_batch <= 1) {
    options.micro_batch = 1;
  } else {
    warnings.emplace_back(
        "--engine transformers draws dropout for a whole micro-batch, so with --micro-batch above "
        "1, another layout may draw other masks");
  }
}

// RoPE extends to any length, if poorly. Learned position embeddings do not.
void check_seq_len(int64_t seq_len, const ModelFacts& model, std::vector<std::string>& warnings) {
  if (seq_len <= model.max_positions) return;
  const std::string text = fmt::format("--seq-len {} is more than the model's {} positions",
                                       seq_len, model.max_positions);
  if (model.limits_positions) throw InputError("{}; lower it", text);
  warnings.push_back(text);
}

// A run keeps only the weights that it trains, and finds the others by the name of its model.
void warn_of_fleeting_base(const Options& options, const ModelSource& model,
                           std::vector<std::string>& warnings) {
  const bool freezes = options.lora_rank > 0 || !options.freeze.empty();
  const fs::path base =
      model.adapter_base && options.lora_rank > 0 ? model.adapter_base->name : model.given.name;
  if (!freezes || !fs::exists(base / kManifestName)) return;
  warnings.push_back(
      fmt::format("this run's checkpoints and adapter will need {}, which its own run deletes if "
                  "it goes on, and which peft cannot load; "
                  "to be safe, write it as a model with farspan export, and give that",
                  base.string()));
}

void check_site_options(const Options& options) {
  const bool is_edge = !options.cloud.empty();
  const bool dials = is_edge || !options.join.empty();
  if (is_edge && !options.join.empty())
    throw InputError("--cloud and --join cannot be combined: a site of many holds the whole model");
  if ((dials || !options.listen.empty()) && options.key.empty())
    throw InputError("--key is required between two sites; make the keys with farspan keygen");
  if (!dials && options.listen.empty() && (!options.key.empty() || !options.proxy.empty()))
    throw InputError("{} needs --cloud or --join", options.key.empty() ? "--proxy" : "--key");
  if (!is_edge && !options.edge_layers.empty() && options.command != Command::kAudit)
    throw InputError("--edge-layers needs --cloud");
  if (options.mirror_cloud && (!is_edge || options.no_mirror_cloud))
    throw InputError("--mirror-cloud {}",
                     is_edge ? "contradicts --no-mirror-cloud" : "needs --cloud");
}

bool has_held_out_data(const Options& options) {
  return !options.eval_data.empty() || !options.eval_split.empty() || options.eval_fraction > 0;
}

void check_held_out_options(const Options& options) {
  if (options.eval_fraction > 0 && (!options.eval_data.empty() || !options.eval_split.empty())) {
    throw InputError("--eval-fraction and {} both give the held-out data; give one of them",
                     options.eval_data.empty() ? "--eval-split" : "--eval-data");
  }
  if (!has_held_out_data(options) && (options.eval_every > 0 || options.keep_best)) {
    throw InputError(
        "{} needs --eval-data, --eval-split or --eval-fraction",
        options.keep_best ? "--keep-best" : fmt::format("--eval-every {}", options.eval_every));
  }
  if (options.keep_best && options.eval_every == 0) {
    throw InputError("--keep-best needs --eval-every, which says how often to compare");
  }
}

}  // namespace

int64_t JobInputs::last_step() const {
  if (options.steps > 0 || !data) return options.steps;
  return options.epochs * ((data->size() + options.batch - 1) / options.batch);
}

Layout check_options(const Options& options, int ranks) {
  const bool coordinates = options.command == Command::kCoordinator;
  const bool listens = coordinates || options.command == Command::kCloud;
  for (const auto& [flag, missing] :
       {std::pair{"--model", options.model.empty()},
        {"--data", !listens && options.data.empty()},
        {"--listen", listens && options.listen.empty()},
        {"--out", (listens || options.command == Command::kTrain) && options.out.empty()},
        {"--sites", coordinates && options.sites == 0},
        {"--steps", coordinates && options.steps == 0}}) {
    if (missing)
      throw InputError("{} is required; see farspan {} --help", flag,
                       command_name(options.command));
  }
  check_site_options(options);
  if (options.steps > 0 && options.epochs > 0) {
    throw InputError("--steps {} and --epochs {} both say when to stop; give one of them",
                     options.steps, options.epochs);
  }
  if (!options.trace.empty() && !options.trace.ends_with(".json"))
    throw InputError("--trace {} must name a .json file", options.trace);
  check_held_out_options(options);

  Layout layout{ranks,
                static_cast<int>(options.tp),
                static_cast<int>(options.zero),
                static_cast<int>(options.shard_ranks),
                options.shares.values,
                static_cast<int>(options.pp)};
  layout.check();
  return options.rank_speeds.empty() ? layout : layout.by_speed(options.rank_speeds);
}

JobInputs make_inputs(Options options, const Layout& layout, ModelSource model) {
  const Architecture& architecture = *model.architecture;
  architecture.check_tp(layout.tp);
  std::vector<std::string> warnings = model.warnings;
  if (options.device == "auto") options.device = "cpu";
  options.dtype = compute_dtype(options) == at::kBFloat16 ? "bf16" : "fp32";
  choose_wires(options, layout, warnings);
  if (options.command != Command::kCloud) {
    if (options.state == "exact")
      options.state.clear();  // a cloud of any release does that unasked
    if (options.steps == 0 && options.epochs == 0) options.epochs = 1;
    if (options.seq_len == 0)
      options.seq_len = std::min(kDefaultSeqLen, architecture.max_positions);
    if (!options.cloud.empty() && options.edge_layers.empty()) options.edge_layers = {1, 1};
    choose_adapters(options, model, warnings);
    choose_micro_batch(options, layout, architecture, warnings);
    check_seq_len(options.seq_len, architecture, warnings);
    warn_of_fleeting_base(options, model, warnings);
  }
  const Handshake::Order order{.wire = parse_wire(options.activation_wire),
                               .evaluates = has_held_out_data(options),
                               .traces = !options.trace.empty(),
                               .trains = options.command != Command::kEval &&
                                         options.command != Command::kInspect &&
                                         options.command != Command::kAudit};
  return {.options = std::move(options),
          .layout = layout,
          .model = std::move(model),
          .order = order,
          .warnings = std::move(warnings)};
}

at::ScalarType compute_dtype(const Options& options) {
  const bool bf16 =
      options.dtype == "bf16" || (options.dtype == "auto" && options.device == "cuda");
  return bf16 ? at::kBFloat16 : at::kFloat;
}

}  // namespace farspan

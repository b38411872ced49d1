#include "frontends/cli/resolve.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/hash.h"
#include "checkpoint/format/assets.h"

#include "checkpoint/format/folders.h"
#include "frontends/cli/site_job.h"

#include "frontends/cli/trainable.h"
#include "models/saved_run.h"

namespace farspan {
namespace {

constexpr int64_t kBucketsOfASite = 32;
constexpr int64_t kLeastBucketBytes = 64 << 10;

int64_t from_megabytes(double megabytes) {
  return std::llround(megabytes * 1e6);
}

StorageSpec resolve_storage(const Options& options) {
  const std::map<std::string, StorageFormat> formats{
      {"", StorageFormat::kPlain}, {"int8", StorageFormat::kInt8}, {"nf4", StorageFormat::kNf4}};
  return {options.state == "8bit", formats.at(options.quantize)};
}

ModelSpec resolve_model(const JobInputs& inputs) {
  const Options& options = inputs.options;
  LoraConfig lora = resolve_lora(options, *inputs.model.architecture);
  lora.frozen = !inputs.order.trains && lora.rank == 0;
  ModelSpec model{options.model, model_to_train(inputs.model, lora), lora, compute_dtype(options),
                  resolve_storage(options)};
  if (options.quantize.empty() || model.quantized_parameters() > 0) return model;
  throw InputError(
      "--quantize {} is for the frozen matrices of the layers, and this run has none; add "
      "--lora-rank or --freeze, or use --state 8bit to train all weights in less memory",
      options.quantize);
}

BatchSpec resolve_batch(const JobInputs& inputs) {
  const Options& options = inputs.options;
  BatchSpec batch{options.batch, options.micro_batch, options.seq_len, !options.no_shuffle};
  if (options.micro_batch_tokens > 0) {
    batch.micro_batch = std::max<int64_t>(1, options.micro_batch_tokens / options.seq_len);
    batch.budget = {options.micro_batch_tokens,
                    /*is_padded=*/inputs.model.architecture->engine == Engine::kTransformers};
  }
  return batch;
}

ParallelSpec resolve_parallel(const JobInputs& inputs, const Handshake& peer) {
  const Options& options = inputs.options;
  std::optional<SiteSplit> split;
  if (const auto role = split_role_of(options))
    split = {*role, options.edge_layers, peer.stages, peer.replicas};
  WorkSizes sizes = work_sizes(options.on_gpus);
  // In bf16 twice the logits take the same memory, and the head's gradient is read half as often.
  if (!options.on_gpus && compute_dtype(options) == at::kBFloat16) sizes.logit_tokens *= 2;
  // Nothing of a bucket can leave for the coordinator until backward has finished all of it.
  if (!options.join.empty()) {
    const Architecture& model = *inputs.model.architecture;
    const int64_t bytes =
        count_parameters(model, resolve_lora(options, model)) * int64_t{sizeof(float)};
    sizes.bucket_bytes =
        std::min(sizes.bucket_bytes, std::max(bytes / kBucketsOfASite, kLeastBucketBytes));
  }
  if (options.bucket_mb > 0) {
    sizes.bucket_bytes = from_megabytes(options.bucket_mb);
    sizes.splits_units = true;
  }
  return {.layout = inputs.layout,
          .placement =
              place_layers(*inputs.model.architecture, inputs.layout, options.stage_layers, split),
          .wires = {parse_wire(options.grad_wire), parse_wire(options.weight_wire),
                    parse_wire(options.activation_wire)},
          .sizes = sizes,
          .prefetch_bytes = from_megabytes(options.prefetch_mb),
          .in_flight_bytes = options.in_flight_mb > 0
                                 ? std::optional(from_megabytes(options.in_flight_mb))
                                 : std::nullopt,
          .recompute = options.recompute,
          .keep_inputs = options.keep_inputs,
          .overlap = !options.no_overlap};
}

OptimizerSpec resolve_optimizer(const Options& options) {
  const std::vector<double>& betas = options.adam_betas;
  if (betas.size() != 2 || std::ranges::max(betas) >= 1) {
    throw InputError("--adam-betas is {}; it must be two numbers below 1, such as 0.9,0.95",
                     fmt::join(betas, ","));
  }
  if (options.optimizer != "sgd")
    return {OptimizerSpec::Kind::kAdamW, options.weight_decay, betas[0], betas[1],
            options.adam_eps};
  if (betas != Options().adam_betas || options.adam_eps != Options().adam_eps)
    throw InputError("--adam-betas and --adam-eps are not for --optimizer sgd; leave them out");
  return {OptimizerSpec::Kind::kSgd, options.weight_decay};
}

LrSchedule resolve_schedule(const Options& options) {
  const std::map<std::string, LrSchedule::Kind> kinds{{"cosine", LrSchedule::Kind::kCosine},
                                                      {"linear", LrSchedule::Kind::kLinear},
                                                      {"constant", LrSchedule::Kind::kConstant}};
  const bool is_fraction = options.warmup < 1;
  if (!is_fraction && options.warmup != std::floor(options.warmup)) {
    throw InputError("--warmup is {}; it must be a whole number of steps, or a fraction below 1",
                     options.warmup);
  }
  return {
      kinds.at(options.lr_schedule),        options.lr,          options.lr_floor,
      static_cast<int64_t>(options.warmup), options.decay_steps, is_fraction ? options.warmup : 0};
}

RunSpec resolve_run(const JobInputs& inputs, const Handshake& peer) {
  const Options& options = inputs.options;
  const bool saves = options.join.empty();
  return {
      .trains = inputs.order.trains,
      .seed = static_cast<uint64_t>(options.seed),
      .last_step = inputs.last_step(),
      .out = options.out,
      .evaluates = inputs.order.evaluates,
      .evaluates_first =
          inputs.order.evaluates && (!split_role_of(options) || peer.evaluates_first),
      .eval_every = options.eval_every,
      .keep_best = options.keep_best,
      .save_every = saves ? options.save_every : 0,
      .save_seconds = saves && options.command != Command::kCloud ? 60 * options.save_minutes : 0,
      .keep_checkpoints = options.keep_checkpoints,
      .force_resume = options.force_resume,
      .adapter_only = options.adapter_only,
      .traces = inputs.order.traces,
      .trace_file = options.trace};
}

uint64_t hash_processor(const Assets& assets) {
  uint64_t hash = 0;
  for (const auto& [name, content] : assets) {
    if (is_processor_file(name)) hash = hash_text(content, hash);
  }
  return hash;
}

}  // namespace

Job resolve_job(const JobInputs& inputs, const Handshake& peer) {
  const Options& options = inputs.options;
  return {.model = resolve_model(inputs),
          .batch = resolve_batch(inputs),
          .parallel = resolve_parallel(inputs, peer),
          .update = {resolve_optimizer(options), resolve_schedule(options), options.clip,
                     options.norm_type},
          .run = resolve_run(inputs, peer),
          .data = inputs.data,
          .held_out = inputs.held_out,
          .images = inputs.images,
          .settings = settings_of(inputs, Scope::kMathematics),
          .warnings = inputs.warnings};
}

Settings settings_of(const JobInputs& inputs, Scope scope) {
  const auto content = [](const Dataset& data) { return "content " + to_hex(data.fingerprint()); };
  const ModelSpec model = resolve_model(inputs);
  const bool has_frozen = model.lora.rank > 0 || !model.lora.frozen_parts.empty();
  // A checkpoint holds the adapter that its run trains on, so there that is a setting of its own.
  Settings settings = scope == Scope::kJob ? settings_of(inputs.model, true)
                                           : settings_of(model.source, has_frozen);
  settings[kEngineSetting] = engine_name(model.architecture().engine);
  settings[kReadersSetting] = "2";
  for (const Overlay& overlay : model.source.overlays) {
    if (overlay.is_trained) settings[kAdapterSetting] = "content " + to_hex(overlay.fingerprint);
  }
  if (inputs.data) settings["--data"] = content(*inputs.data);
  if (inputs.data && model.architecture().sees_images)
    settings["--image-options"] = "content " + to_hex(hash_processor(inputs.model.assets));
  if (const auto role = split_role_of(inputs.options))
    settings[kSiteSetting] = facts_of(*role).name;
  settings["--lora-dropout"] =
      model.lora.dropout > 0 ? fmt::format("{}", model.lora.dropout) : "not given";
  settings.merge(settings_of(inputs.options, scope));
  if (scope == Scope::kJob) {
    if (const std::string& version = model.architecture().library_version; !version.empty())
      settings["the version of transformers"] = version;
    settings["--eval-data"] = inputs.held_out ? content(*inputs.held_out) : "not given";
  } else {
    settings.erase("--decay-steps");  // a checkpoint has it in its Progress
  }
  return settings;
}

}  // namespace farspan

#include "frontends/cli/trainable.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <regex>

#include "base/error.h"
#include "base/text.h"

namespace farspan {
namespace {

constexpr const char* kAllLinear = "all-linear";

using Names = std::vector<std::string>;

// The embedding and the head.
Names vocabulary_modules(const ModelFacts& model) {
  return {module_of(model.embedding), module_of(model.head)};
}

bool selects_any(const std::string& target, const Names& modules) {
  return std::ranges::any_of(modules,
                             [&](const std::string& module) { return is_target(module, target); });
}

bool selects(const Names& targets, const std::string& module) {
  return std::ranges::any_of(targets,
                             [&](const std::string& target) { return is_target(module, target); });
}

std::string last_part(const std::string& module) {
  return module.substr(module.rfind('.') + 1);
}

// Takes the flags that were not given from the adapter.
void inherit_adapter(Options& options, const ModelSource& model) {
  const Overlay& adapter = model.overlays.back();
  if (adapter.scales.empty()) return;
  const auto& [first, scale] = *adapter.scales.begin();
  if (options.lora_rank == 0) options.lora_rank = adapter.shapes.at(first + kLoraA)[0];
  if (options.lora_alpha == 0) options.lora_alpha = scale * static_cast<double>(options.lora_rank);
  if (options.lora_dropout < 0 && adapter.dropout > 0) options.lora_dropout = adapter.dropout;
  if (!options.lora_targets.empty()) return;
  Names targets;
  for (const std::string& linear : adaptable_modules(*model.architecture)) {
    if (std::ranges::any_of(adapter.scales,
                            [&](const auto& one) { return is_target(one.first, linear); }))
      targets.push_back(linear);
  }
  for (const std::string& module : vocabulary_modules(*model.architecture)) {
    if (adapter.shapes.contains(module + ".weight")) targets.push_back(last_part(module));
  }
  options.lora_targets = fmt::to_string(fmt::join(targets, ","));
}

// "layers.0-2" stands for layers.0, layers.1 and layers.2.
Names expand_range(const std::string& part, int64_t layers) {
  static const std::regex kRange(R"((.{0,100}\.)(\d{1,9})-(\d{1,9})(\..{0,100})?)");
  std::smatch match;
  if (!std::regex_match(part, match, kRange)) return {part};
  const int64_t first = std::stoll(match[2]);
  const int64_t last = std::stoll(match[3]);
  if (first > last || last >= layers) {
    throw InputError("--freeze names '{}', but the model's layers are 0-{}", part, layers - 1);
  }
  Names parts;
  for (int64_t layer = first; layer <= last; ++layer)
    parts.push_back(fmt::format("{}{}{}", match.str(1), layer, match.str(4)));
  return parts;
}

Names resolve_frozen(const std::string& option, const Architecture& model) {
  const std::map<std::string, Shape> tensors = tensor_shapes(model);
  Names parts;
  for (const std::string& given : split(option, ',')) {
    for (const std::string& part : expand_range(given, model.num_layers)) {
      const bool ties = model.tied && has_name_part(model.head, part);
      if (ties) parts.push_back(model.embedding);
      parts.push_back(part);
      if (ties || std::ranges::any_of(
                      tensors, [&](const auto& one) { return has_name_part(one.first, part); }))
        continue;
      throw InputError(
          "--freeze names '{}', which is in the name of no weight; give parts such as {}, {}.0-1, "
          "{} or {}",
          part, last_part(module_of(model.embedding)), model.layers,
          adaptable_modules(model).back(), module_of(model.head));
    }
  }
  return parts;
}

void resolve_targets(const std::string& option, const Architecture& model, LoraConfig& lora) {
  const Names linears = adaptable_modules(model);
  const Names ends = vocabulary_modules(model);
  Names given = split(option, ',');
  if (given.size() > 1 && given.back().empty()) given.pop_back();  // after a trailing comma
  for (const std::string& name : given) {
    if (selects_any(name, model.linears)) {
      lora.targets.push_back(name);
    } else if (!selects_any(name, ends)) {
      throw InputError(
          "--lora-targets names '{}', which ends no name of this model's linears: {}; it also "
          "takes {}, {} and {}",
          name, show_list(linears, "and"), kAllLinear, last_part(ends[0]), ends[1]);
    }
  }
  if (lora.targets.empty()) {
    throw InputError(
        "--lora-targets {} names no linear to adapt; add {}, or leave out LoRA and use --freeze",
        option, kAllLinear);
  }
  // A tied matrix is both.
  const bool both = model.tied && (selects(given, ends[0]) || selects(given, ends[1]));
  for (const std::string& module : ends) {
    if ((both || selects(given, module)) && !lora.freezes(module) &&
        !(both && lora.freezes(ends[0] + ".weight")))
      lora.whole_modules.push_back(module);
  }
}

void check_learns_tokens(const ModelSource& model, const LoraConfig& lora) {
  if (lora.trains(model.architecture->embedding) && lora.trains(model.architecture->head)) return;
  throw InputError(
      "--freeze takes the embedding or the head, which must learn the tokens that --chat-template "
      "adds: {}; leave them out of it",
      show_list(model.added_tokens, "and"));
}

}  // namespace

void choose_adapters(Options& options, const ModelSource& model,
                     std::vector<std::string>& warnings) {
  // An adapter that lies beside its base model's weights is by default a part of that model.
  const bool is_adapter =
      model.adapter_base && (model.adapter_base->name != model.given.name || options.lora_rank > 0);
  // Rounding a merged weight would lose most of what the adapter adds to it.
  const bool stays_apart = options.command == Command::kTrain ||
                           options.command == Command::kCoordinator ||
                           options.command == Command::kPlan || !options.quantize.empty();
  if (is_adapter && stays_apart) inherit_adapter(options, model);
  if (options.lora_rank == 0) {
    if (options.lora_alpha == 0 && options.lora_targets.empty() && options.lora_dropout <= 0 &&
        !options.adapter_only)
      return;
    throw InputError(
        "--lora-alpha, --lora-dropout, --lora-targets and --adapter-only need --lora-rank");
  }
  if (options.lora_dropout >= 1) throw InputError("--lora-dropout is 1; it must be below 1");
  if (options.lora_alpha == 0) options.lora_alpha = 2.0 * options.lora_rank;

  Names targets;
  for (const std::string& name :
       split(options.lora_targets.empty() ? kAllLinear : options.lora_targets, ',')) {
    std::ranges::copy(name == kAllLinear ? adaptable_modules(*model.architecture) : Names{name},
                      std::back_inserter(targets));
  }
  const Names before = targets;
  for (const std::string& module : vocabulary_modules(*model.architecture)) {
    if (!model.added_tokens.empty() && !selects(before, module))
      targets.push_back(last_part(module));
  }
  if (targets != before) {
    warnings.push_back(
        fmt::format("the embedding and the head are trained in full beside the adapters, because "
                    "the model has yet to learn the tokens that --chat-template adds: {}",
                    show_list(model.added_tokens, "and")));
  }
  options.lora_targets = fmt::to_string(fmt::join(targets, ","));
}

LoraConfig resolve_lora(const Options& options, const Architecture& model) {
  LoraConfig lora{.rank = options.lora_rank,
                  .alpha = options.lora_alpha,
                  .dropout = std::max(0.0, options.lora_dropout)};
  if (!options.freeze.empty()) lora.frozen_parts = resolve_frozen(options.freeze, model);
  if (lora.rank > 0) resolve_targets(options.lora_targets, model, lora);
  if (options.freeze.empty()) return lora;
  const auto is_trained = [&](const auto& tensor) {
    return lora.rank == 0 || is_lora_factor(tensor.first);
  };
  if (std::ranges::any_of(tensor_shapes(model, lora), is_trained)) return lora;
  throw InputError("--freeze {} leaves nothing to {}; name fewer parts", options.freeze,
                   lora.rank > 0 ? "adapt" : "train");
}

ModelSource model_to_train(ModelSource model, const LoraConfig& lora) {
  if (!model.added_tokens.empty() && !lora.frozen) check_learns_tokens(model, lora);
  if (!model.adapter_base || lora.rank == 0) return model;
  const std::string remedy =
      fmt::format("leave that flag out, and otherwise {}",
                  model.adapter_base->name == model.given.name
                      ? "remove adapter_config.json to train the weights beside it"
                      : "merge the adapter with farspan export and give that model");
  Overlay& adapter = model.overlays.back();
  adapter.is_trained = true;
  const std::map<std::string, Shape> trained = tensor_shapes(*model.architecture, lora);
  for (const auto& [name, shape] : adapter.shapes) {
    if (trained.contains(name) && trained.at(name) == shape) continue;
    throw InputError(
        "the adapter in {} has {} of shape {}, which this run would not train; if a LoRA flag or "
        "--freeze excludes it, {}",
        adapter.origin, name, shape, remedy);
  }
  for (const auto& [module, scale] : adapter.scales) {
    if (std::abs(scale - lora.scale()) <= 1e-9 * scale) continue;
    throw InputError(
        "the adapter in {} scales {} by {}, and --lora-alpha {} would make that {}; {}",
        adapter.origin, module, scale, lora.alpha, lora.scale(), remedy);
  }
  return model;
}

}  // namespace farspan

#include "train/agreement.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"
#include "comm/collectives.h"
#include "models/saved_run.h"

namespace farspan {

void check_ranks_agree(const RankContext& context, const Group& ranks, const Settings& mine) {
  context.enter("compare options");
  // A file name need not be UTF-8.
  const std::vector<std::string> all = all_gather_text(
      ranks, nlohmann::json(mine).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  std::map<std::string, std::vector<std::string>> values;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    for (const auto& [name, value] : nlohmann::json::parse(all[rank]).get<Settings>()) {
      values.try_emplace(name, all.size(), "unknown to its release").first->second[rank] = value;
    }
  }
  std::vector<std::string> differences;
  for (const auto& [name, by_rank] : values) {
    if (std::ranges::count(by_rank, by_rank[0]) == std::ssize(by_rank)) continue;
    differences.push_back(fmt::format("{} ({})", name, show_by_rank(by_rank)));
  }
  if (differences.empty()) return;
  throw InputError("the ranks differ in {}; start them all with the same options and files",
                   show_list(differences, "and"));
}

void check_replicas_agree(const ModelSource& source, const ShardedModel& model) {
  const Group& replicas = model.mesh().replicate;
  if (replicas.size() == 1) return;
  model.mesh().context.enter("compare the weights");
  uint64_t hash = 0;
  for (const Slice& slice : model.slices()) {
    // The matmul that merges an adapter may round differently on unlike processors.
    const bool is_merged = std::ranges::any_of(source.overlays, [&](const Overlay& overlay) {
      return !overlay.is_trained && overlay.scales.contains(module_of(slice.piece.name));
    });
    if (!source.has_weights() || is_lora_factor(slice.piece.name) || is_merged) continue;
    const at::Tensor values = slice.master.data().cpu();
    hash = mix(hash, hash_bytes(values.const_data_ptr(), values.nbytes()));
    model.mesh().context.tick();
  }
  const std::vector<std::string> all = all_gather_text(replicas, to_hex(hash));
  if (std::ranges::count(all, all[0]) == replicas.size()) return;
  std::vector<int> ranks;
  for (const Group::Member& member : replicas.members()) ranks.push_back(member.world_rank);
  throw InputError("the ranks read different weights from --model ({}); copy it to each host again",
                   show_by_rank(all, ranks));
}

const Settings& settings_when_unrecorded() {
  static const Settings kSettings{
      {"--adam-betas", "[0.9, 0.999]"},
      {"--adam-eps", "1e-08"},
      {"--batch", "8"},
      {"--clip", "1"},
      {"--edge-layers", "not given"},
      {kEngineSetting, "native"},
      {"--eval-fraction", "not given"},
      {"--freeze", "not given"},
      {"--lora-alpha", "not given"},
      {"--lora-dropout", "not given"},
      {"--lora-rank", "not given"},
      {"--lora-targets", "not given"},
      {"--lr", "0.0001"},
      {"--lr-floor", "0.1"},
      {"--lr-schedule", R"("cosine")"},
      {"--no-shuffle", "false"},
      {"--norm-type", "2"},
      {"--optimizer", R"("adamw")"},
      {"--quantize", "not given"},
      {"--seed", "0"},
      {"--seq-len", "not given"},
      {"--warmup", "0"},
      {"--weight-decay", "0"},
  };
  return kSettings;
}

uint64_t hash_of_settings(const Settings& settings) {
  uint64_t hash = 0;
  for (const auto& [name, value] : settings) {
    const auto usual = settings_when_unrecorded().find(name);
    if (name != kReadersSetting &&
        (usual == settings_when_unrecorded().end() || usual->second != value))
      hash = hash_text(value, hash_text(name, hash));
  }
  return hash;
}

std::optional<std::string> check_resume(const Job& job, const Manifest& manifest) {
  Settings before = manifest.settings;
  Settings now = job.settings;
  if (job.update.schedule.decay_steps > 0) {
    before["--decay-steps"] = std::to_string(manifest.progress.decay_steps);
    now["--decay-steps"] = std::to_string(job.update.schedule.decay_steps);
  }
  before.merge(Settings(settings_when_unrecorded()));
  if (!before.contains(kInitializerSetting)) now.erase(kInitializerSetting);
  now.erase(kReadersSetting);
  before.try_emplace(kAdapterSetting, "not given");

  std::vector<std::string> differences;
  for (const auto& [name, value] : now) {
    if (before[name] == value) continue;
    differences.push_back(fmt::format("{} was {} and is now {}", name, before[name], value));
  }
  if (differences.empty()) return std::nullopt;
  std::string text = show_list(differences, "and");
  // These decide which tensors a checkpoint has.
  for (const char* name : {"--edge-layers", "--lora-rank", "--freeze", kEngineSetting}) {
    if (!now.contains(name) || before[name] == now[name]) continue;
    throw InputError(
        "{} holds a run at step {} with other settings: {}. {} is fixed for a run; use its "
        "settings, or give its finished model/ as --model with another --out",
        job.run.out.string(), manifest.progress.step, text, name);
  }
  if (job.run.force_resume) return text;
  const auto differs = [&](const char* name) {
    return now.contains(name) && before[name] != now[name];
  };
  if (!before.contains(kReadersSetting) &&
      (differs("--data") || differs("--model") || differs(kAdapterSetting))) {
    text +=
        ". The run was saved by an earlier release, and this one corrects how some rows become "
        "tokens and how some models are read, so the same files may now give other samples; "
        "farspan inspect shows them";
  }
  throw InputError(
      "{} holds a run at step {} with other settings: {}. Use its settings or another "
      "--out, or go on knowingly with --force-resume",
      job.run.out.string(), manifest.progress.step, text);
}

}  // namespace farspan

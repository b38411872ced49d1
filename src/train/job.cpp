#include "train/job.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/hash.h"

namespace farspan {
namespace {

constexpr int64_t kUsualSequenceLength = 512;
constexpr int64_t kUsualMicroBatchTokens = 2048;

void choose_wires(Options& options, const Layout& layout, std::vector<std::string>& warnings) {
  const auto choose = [&](std::string& wire, const char* flag, const char* narrow, bool travels,
                          const char* needs) {
    const char* implied = options.wire == "8bit" ? narrow : "exact";
    if (wire.empty()) wire = implied;
    if (wire != implied && wire != "exact" && !travels) {
      warnings.push_back(fmt::format("{} {} has no effect without {}", flag, wire, needs));
    }
  };
  choose(options.grad_wire, "--grad-wire", "fp8", layout.replicas() > 1, "a second replica");
  choose(options.weight_wire, "--weight-wire", "int8", layout.shards() > 1,
         "--zero 1, 2 or 3 on several replicas");
  choose(options.activation_wire, "--activation-wire", "int8", layout.tp > 1, "--tp");
}

}  // namespace

int64_t Job::last_step() const {
  if (options.steps > 0) return options.steps;
  return options.epochs * ((data.size() + options.batch - 1) / options.batch);
}

std::map<std::string, std::string> Job::identity(Scope scope) const {
  std::map<std::string, std::string> settings = settings_of(options, scope);
  settings["--model"] = "content " + to_hex(model.fingerprint());
  settings["--data"] = "content " + to_hex(data.fingerprint());
  if (scope < Scope::kMathematics) {
    settings["--eval-data"] = held_out ? "content " + to_hex(held_out->fingerprint()) : "not given";
  } else {
    settings.erase("--decay-steps");  // Progress has it
  }
  return settings;
}

Layout check_options(const Options& options, int ranks) {
  for (const auto& [flag, missing] : {std::pair{"--model", options.model.empty()},
                                      {"--data", options.data.empty()},
                                      {"--out", options.out.empty()}}) {
    if (missing) throw InputError("{} is required; see farspan train --help", flag);
  }
  if (options.steps > 0 && options.epochs > 0) {
    throw InputError("--steps {} and --epochs {} both say when to stop; give one of them",
                     options.steps, options.epochs);
  }
  if (options.eval_every > 0 && options.eval_data.empty()) {
    throw InputError("--eval-every {} needs --eval-data", options.eval_every);
  }
  Layout layout{ranks, static_cast<int>(options.tp), static_cast<int>(options.zero),
                static_cast<int>(options.shard_ranks), options.shares};
  layout.check();
  return layout;
}

Job make_job(Options options, const Layout& layout, ModelSource model, DataSource text) {
  const ModelConfig& config = model.config;
  config.check_split(layout.tp);
  std::vector<std::string> warnings = model.warnings;

  if (options.steps == 0 && options.epochs == 0) options.epochs = 1;
  if (options.seq_len == 0) options.seq_len = std::min(kUsualSequenceLength, config.positions);
  if (options.micro_batch == 0) {
    options.micro_batch = std::max<int64_t>(1, kUsualMicroBatchTokens / options.seq_len);
  }
  if (options.device == "auto") options.device = "cpu";
  if (options.dtype == "auto") options.dtype = "fp32";
  choose_wires(options, layout, warnings);

  text.sequence_length = options.seq_len;
  text.vocabulary = config.vocabulary;
  const auto read = [&](const std::vector<std::string>& files) {
    text.files.assign(files.begin(), files.end());
    Dataset rows(text);
    warnings.insert(warnings.end(), rows.warnings().begin(), rows.warnings().end());
    return rows;
  };
  Dataset data = read(options.data);
  std::optional<Dataset> held_out;
  if (!options.eval_data.empty()) held_out = read(options.eval_data);

  if (options.seq_len > config.positions) {
    warnings.push_back(fmt::format("--seq-len {} is more than the model's {} positions",
                                   options.seq_len, config.positions));
  }
  return {std::move(options), layout, std::move(model), std::move(data), std::move(held_out),
          std::move(warnings)};
}

}  // namespace farspan

#include "frontends/cli/plan.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/text.h"
#include "frontends/cli/find_model.h"
#include "frontends/cli/machines.h"
#include "frontends/cli/resolve.h"
#include "planner/planner.h"

namespace farspan {
namespace {

constexpr size_t kListedLayouts = 12;

std::string flags_of(const Layout& layout, const std::vector<int64_t>& stage_layers) {
  std::string flags;
  if (layout.tp > 1) flags += fmt::format("--tp {} ", layout.tp);
  if (layout.pp > 1) flags += fmt::format("--pp {} ", layout.pp);
  if (!stage_layers.empty())
    flags += fmt::format("--stage-layers {} ", fmt::join(stage_layers, ","));
  if (layout.zero > 0) flags += fmt::format("--zero {} ", layout.zero);
  if (layout.shard_ranks > 0) flags += fmt::format("--shard-ranks {} ", layout.shard_ranks);
  if (!layout.shares.empty()) flags += fmt::format("--shares {} ", fmt::join(layout.shares, ","));
  return flags;
}

std::string flags_of(const Candidate& candidate, bool is_split) {
  const std::vector<int64_t>& layers = candidate.stage_layers;
  const std::string flags = is_split
                                ? fmt::format("--edge-layers {},{} ", layers.front(), layers.back())
                                : flags_of(candidate.layout, layers);
  return flags + fmt::format("--micro-batch {}{}", candidate.micro_batch,
                             candidate.recompute ? " --recompute" : "");
}

std::string ways_to_fit(const ModelSpec& model) {
  std::vector<std::string> ways{"more ranks"};
  if (model.lora.rank == 0 && !model.storage.compact_state) ways.emplace_back("--state 8bit");
  if (model.lora.rank == 0) ways.emplace_back("--lora-rank 16");
  if (model.storage.quantization != StorageFormat::kNf4)
    ways.emplace_back(model.lora.rank == 0 ? "--lora-rank 16 --quantize nf4" : "--quantize nf4");
  if (model.dtype != at::kBFloat16) ways.emplace_back("--dtype bf16");
  ways.emplace_back("a shorter --seq-len");
  return show_list(ways, "or");
}

// With the options of the plan that `name` takes too.
std::string command_with(Command name, const Options& options) {
  std::string command = fmt::format("farspan {}", command_name(name));
  for (const Option& option : option_table()) {
    std::string value = option.show(options);
    if (!option.is_for(Command::kPlan) || !option.is_for(name) || value == option.show(Options()) ||
        option.name == std::string("micro-batch"))
      continue;
    if (value.find_first_of(" '$*") == std::string::npos) std::erase(value, '"');
    command += fmt::format(" --{} {}", option.name, value);
  }
  return command;
}

std::string commands_for(const Options& options, const Machines& machines, const Candidate& best) {
  const std::string command =
      fmt::format("{} {} --data FILE --out DIR", command_with(Command::kTrain, options),
                  flags_of(best, plans_a_split(options)));
  if (plans_a_split(options)) {
    return fmt::format(
        "{}{} --listen 0.0.0.0:7070 --key cloud.pem --out DIR\n{} --cloud HOST:7070 --key edge.pem",
        command_with(Command::kCloud, options), best.recompute ? " --recompute" : "", command);
  }
  if (machines.ranks == machines.ranks_per_host)
    return fmt::format("{} --nproc {}", command, machines.ranks);
  // Shares and layers go by rank, so unequal hosts must keep their order.
  return fmt::format("torchrun --nnodes {} --nproc-per-node {} {} --no-python {}",
                     machines.ranks / machines.ranks_per_host, machines.ranks_per_host,
                     machines.unequal.empty()
                         ? "--rdzv-backend c10d --rdzv-endpoint FIRST_HOST:29400"
                         : "--node-rank HOST_NUMBER --master-addr FIRST_HOST",
                     command);
}

}  // namespace

void run_plan(const Options& given, const Mesh& mesh, Host& host, Console& console) {
  if (given.model.empty()) throw InputError("--model is required; see farspan plan --help");
  const JobInputs inputs = make_inputs(given, Layout(), model_of(given, {.weights = false}, host));
  const Job job = resolve_job(inputs);
  Options options = given;
  options.seq_len = inputs.options.seq_len;
  options.dtype = inputs.options.dtype;
  const Machines machines = find_machines(options, mesh.world, mesh.context.device());
  console.say(describe_machines(machines));
  const bool is_split = plans_a_split(options);
  if (is_split && job.model.architecture().num_layers < 3)
    throw InputError("--model {} cannot be split, which takes at least 3 layers", options.model);
  const auto micro_batch = given.micro_batch > 0 ? std::optional(given.micro_batch) : std::nullopt;
  std::vector<Candidate> candidates =
      (is_split ? plan_splits : plan_layouts)(job, machines, micro_batch);
  const std::string room =
      machines.unequal.empty() ? show_bytes(machines.memory_bytes) + " each" : "the memory of each";
  if (candidates.empty() && options.batch < machines.ranks && !is_split) {
    throw InputError(
        "no layout of {} ranks both has a sample of --batch {} for each replica and is predicted "
        "to fit in {}; raise --batch",
        machines.ranks, options.batch, room);
  }
  if (candidates.empty()) {
    throw InputError("no layout of {} ranks is predicted to fit in {}; try {}", machines.ranks,
                     room, ways_to_fit(job.model));
  }
  console.say(
      fmt::format("\nPredictions, not measurements, for steps of {} samples of {} "
                  "tokens:\n{:>10}{:>12}{:>12}  layout",
                  options.batch, options.seq_len, "seconds", "memory MB", "sent MB"));
  candidates.resize(std::min(candidates.size(), kListedLayouts));
  for (const Candidate& candidate : candidates) {
    const CostEstimate& expected = candidate.cost;
    console.say(fmt::format("{:10.3f}{:12.0f}{:12.2f}  {}", expected.seconds,
                            expected.peak_bytes() / 1e6, expected.sent_bytes / 1e6,
                            flags_of(candidate, is_split)));
  }
  console.say("\n" + commands_for(options, machines, candidates[0]));
}

}  // namespace farspan

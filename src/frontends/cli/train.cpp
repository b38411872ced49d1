#include "frontends/cli/train.h"

#include <tuple>

#include "base/error.h"
#include "frontends/cli/advice.h"
#include "frontends/cli/devices.h"
#include "frontends/cli/inputs.h"
#include "frontends/cli/progress.h"
#include "frontends/cli/resolve.h"
#include "frontends/cli/signals.h"
#include "frontends/cli/site_job.h"
#include "frontends/cli/speed.h"
#include "frontends/cli/star_job.h"
#include "ops/kernels.h"
#include "runtime/tensor_memory.h"
#include "train/agreement.h"
#include "train/completion.h"

namespace farspan {
namespace {

// A cloud knows its job only now. All its ranks must refuse together, since it then goes on.
void check_cloud_fits(const SiteJob& agreed, const RankPlace& place) {
  const std::optional<std::string> failure = attempt_together(agreed.site->ranks(), [&] {
    check_job_fits(agreed.job, agreed.inputs.options, place);
    check_division(agreed.job);
  });
  if (failure) throw InputError("{}", *failure);
}

// Between hosts, gathering an input again costs more than the memory that keeping it takes.
Options with_kept_inputs(Options options, const Group& world) {
  if (options.keep_inputs && options.no_keep_inputs)
    throw InputError("--keep-inputs and --no-keep-inputs contradict each other; give one");
  const std::vector<Group::Member>& ranks = world.members();
  for (int rank = 0; rank < world.size() && !options.no_keep_inputs; ++rank) {
    if (ranks[rank].host != ranks[rank - rank % options.tp].host) options.keep_inputs = true;
  }
  return options;
}

// Collective. A GPU is faster on larger micro-batches, so it takes what every rank has room for.
// The cost model knows that well enough only for the native decoder on fused kernels.
void widen_micro_batches(JobInputs& inputs, const Mesh& mesh) {
  if (!inputs.options.on_gpus || inputs.options.micro_batch_tokens == 0 ||
      inputs.model.architecture->engine != Engine::kNative)
    return;
  const c10::Device gpu = mesh.context.device();
  const double free_bytes =
      Kernels::on(gpu).why_plain().empty() ? tensor_memory::free_bytes(gpu) : 0;
  inputs.options.micro_batch_tokens = widest_micro_batch(
      resolve_job(inputs), std::ranges::min(all_gather_numbers(mesh.world, {free_bytes}))[0]);
}

// The result is on rank 0's disk.
std::optional<std::string> find_completion(const JobInputs& inputs, const Group& world) {
  const bool looks = inputs.data && world.rank() == 0;
  const std::string text = all_gather_text(
      world, looks ? describe_complete_run(resolve_job(inputs)).value_or("") : "")[0];
  return text.empty() ? std::nullopt : std::optional(text);
}

}  // namespace

int run_train(const Options& options, const Mesh& mesh, const std::shared_ptr<Rescue>& rescue,
              Host& host, Console& console) {
  const auto run = [&](const JobInputs& inputs, const Job& job, const Site& site) {
    ProgressDisplay display(inputs, job, mesh.world, host, console);
    try {
      return run_training(job, site, {mesh.factory, listen_for_stop, rescue}, display, console);
    } catch (const c10::OutOfMemoryError& error) {
      throw Error("out of memory: {}\n{}", error.what_without_backtrace(),
                  explain_memory(job, inputs.options));
    }
  };

  check_output_paths(options, mesh.world.rank() == 0);
  const RankPlace place{mesh.context.device(), mesh.world.ranks_on_own_host()};
  const auto prepare = [&](Options given) {
    given = with_measured_speeds(with_kept_inputs(std::move(given), mesh.world), mesh, console);
    JobInputs inputs =
        prepare_inputs(given, mesh.world.size(), host, console, *mesh.context.activity(), place);
    check_ranks_agree(mesh.context, mesh.world, settings_of(inputs, Scope::kJob));
    widen_micro_batches(inputs, mesh);
    if (inputs.model.architecture->engine != Engine::kNative) expect_many_attention_shapes();
    return inputs;
  };
  // A site of many knows its job only when it has reached the coordinator.
  std::optional<JobInputs> own;
  if (options.join.empty()) {
    own = prepare(options);
  } else {
    check_before_joining(options, mesh.world.size(), host, console, *mesh.context.activity());
  }
  const std::optional<SiteSpec> spec = site_spec_of(options);
  if (own && !spec) return run(*own, resolve_job(*own), Site(mesh.context, mesh.world)).signal;

  // A folder that another run holds is refused now, and not when the other site has come.
  if (!options.out.empty()) std::ignore = Output(options.out, mesh.world);
  const auto session = [&](const Peer& peer) -> std::optional<int> {
    const SiteJob agreed = own ? agree_on_job(*own, peer) : join_job(options, prepare, peer);
    if (!agreed.job.data) check_cloud_fits(agreed, place);
    const Ending ending = run(agreed.inputs, agreed.job, *agreed.site);
    if (ending.finished && !own) peer.send(MessageKind::kDone, "");
    if (!ending.finished && ending.signal == 0) return std::nullopt;
    return ending.signal;
  };
  return run_sessions(spec.value_or(SiteSpec()), mesh.context, mesh.world,
                      {session, received_stop_signal, stop_listening,
                       own ? find_completion(*own, mesh.world) : std::nullopt},
                      console);
}

}  // namespace farspan

#include <ATen/Parallel.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "comm/rendezvous.h"
#include "frontends/cli/arguments.h"
#include "frontends/cli/audit.h"
#include "frontends/cli/devices.h"
#include "frontends/cli/export.h"
#include "frontends/cli/generate.h"
#include "frontends/cli/host.h"
#include "frontends/cli/inputs.h"
#include "frontends/cli/inspect.h"
#include "frontends/cli/plan.h"
#include "frontends/cli/signals.h"
#include "frontends/cli/site_job.h"
#include "frontends/cli/star_job.h"
#include "frontends/cli/tools.h"
#include "frontends/cli/train.h"
#include "runtime/tensor_memory.h"
#include "sites/link/keys.h"

namespace farspan {
namespace {

using namespace std::chrono_literals;

// How long a rank that has failed or been stopped waits for its messages to be read.
constexpr std::chrono::milliseconds kLastWords = 1s;

struct Failure {
  std::string message;
  int status = 1;
  bool symptom = false;  // the cause is probably on another rank
};

// Describes the exception that is being handled.
Failure current_failure() {
  try {
    throw;
  } catch (const InputError& error) {
    return {error.what(), 2};
  } catch (const TransferError& error) {
    return {error.what(), 1, true};
  } catch (const c10::DistError& error) {
    return {fmt::format("lost contact with the other ranks: {}", error.what_without_backtrace()), 1,
            true};
  } catch (const c10::Error& error) {
    return {error.what_without_backtrace()};
  } catch (const std::exception& error) {
    return {error.what()};
  }
}

[[noreturn]] void end_rank(const std::shared_ptr<Rescue>& rescue, const AbortDecision& decision) {
  if (decision.speaker) print_error(decision.message);
  rescue->on_abort();
  // A launcher ends all ranks when the first has gone.
  if (!decision.speaker) std::this_thread::sleep_for(300ms);
  NonBlockingOutput::drain(kLastWords);
  ::_exit(decision.status);
}

void set_threads(int64_t wanted, int ranks_on_host) {
  if (wanted == 0 && !environment_variable("OMP_NUM_THREADS").empty()) return;
  // A rank that its launcher has pinned has those cores to itself.
  cpu_set_t allowed;
  const int cores = at::get_num_threads();
  const bool pinned = ::sched_getaffinity(0, sizeof(allowed), &allowed) == 0 &&
                      CPU_COUNT(&allowed) * ranks_on_host <= ::sysconf(_SC_NPROCESSORS_ONLN) &&
                      ranks_on_host > 1;
  const int share = pinned ? cores : cores / ranks_on_host;
  at::set_num_threads(wanted > 0 ? static_cast<int>(wanted) : std::max(1, share));
}

// All is saved, so a run that has finished may now wait for a paused terminal.
int exit_status(int signal) {
  stop_listening();
  while (!NonBlockingOutput::drain(kLastWords) && signal == 0) continue;
  return signal == 0 ? 0 : 128 + signal;
}

int coordinate(const Options& options, Host& host) {
  const NonBlockingOutput output;
  set_threads(options.threads, 1);
  tensor_memory::install();
  return exit_status(run_coordinator_command(options, host));
}

// Returns 0, or the signal for which this rank has saved and stopped.
int serve(Options options, Rendezvous& rendezvous, const RankContext& context, int ranks,
          const std::shared_ptr<Rescue>& rescue, Host& host, Console& console) {
  std::vector<int> everyone(ranks);
  std::iota(everyone.begin(), everyone.end(), 0);
  const GroupFactory make_group = std::bind_front(&Rendezvous::make_group, &rendezvous, context);
  const Group world = make_group("job", everyone, GroupUse::kHostTransfers);
  const Mesh mesh{.context = context, .world = world, .factory = make_group};
  const bool plans = options.command == Command::kPlan;
  options.on_gpus = plans ? options.device == "cuda" : rendezvous.ranks_have_own_gpus();
  if (!plans) return run_train(options, mesh, rescue, host, console);
  run_plan(options, mesh, host, console);
  return 0;
}

int run_as_rank(const Options& options, const LaunchEnv& launch_env, Host& host) {
  const auto rescue = std::make_shared<Rescue>();
  Rendezvous rendezvous(launch_env, host,
                        std::chrono::milliseconds(std::llround(options.timeout * 1e3)),
                        std::bind_front(end_rank, rescue));
  try {
    Console console(launch_env.rank != 0);
    if (!rendezvous.interface().loopback && rendezvous.local_rank() == 0) {
      Console().say(fmt::format("{:<8}rank {} uses interface {} ({})", "network", launch_env.rank,
                                rendezvous.interface().name, rendezvous.interface().address));
    }
    set_threads(options.threads, rendezvous.local_world_size());
    const RankContext context = rendezvous.join(open_device(options, rendezvous.local_rank()));
    if (rendezvous.ranks_share_a_gpu()) {
      console.say(fmt::format(
          "{:<8}ranks share a GPU, so transfers use no NCCL and pass through pinned host memory",
          "device"));
    }

    tensor_memory::install();
    const int signal = serve(options, rendezvous, context, launch_env.ranks, rescue, host, console);
    rendezvous.shut_down();
    rendezvous.watchdog().finish();
    return exit_status(signal);
  } catch (const std::exception&) {
    const Failure failure = current_failure();
    rendezvous.watchdog().fail(failure.message, failure.status, failure.symptom);
    throw;
  }
}

int run_on_ranks(const Options& options, Host& host) {
  const NonBlockingOutput output;
  if (const std::optional<LaunchEnv> launch_env = host.launch_env()) {
    if (launch_env->store_file.empty() && options.nproc > 1) {
      throw InputError(
          "--nproc {} starts ranks, but a launcher (RANK and WORLD_SIZE, or MPI) has made this "
          "process one already; leave out --nproc",
          options.nproc);
    }
    if (launch_env->store_file.empty() && options.restarts > 0) {
      throw InputError(
          "--restarts {} is for ranks that --nproc starts; under torchrun use its "
          "--max-restarts",
          options.restarts);
    }
    return run_as_rank(options, *launch_env, host);
  }
  const int ranks = std::max(1, static_cast<int>(options.nproc));
  if (ranks == 1 && options.restarts == 0) return run_as_rank(options, LaunchEnv{}, host);

  // Bad input is found here, once, and the ranks find the model and the tokens in their caches.
  Console console;
  Activity unwatched;
  check_room_for_processes(ranks);
  check_output_paths(options, /*is_first_rank=*/true);
  // Each rank checks its own GPU, which this process should not open.
  const auto place =
      options.device == "cuda" ? std::nullopt : std::optional(RankPlace{c10::kCPU, ranks});
  if (options.join.empty()) {
    prepare_inputs(options, ranks, host, console, unwatched, place);
  } else {
    check_before_joining(options, ranks, host, console, unwatched);
  }
  if (const auto site = site_spec_of(options)) check_key(site->key, site->role);
  return host.launch(ranks, static_cast<int>(options.restarts));
}

}  // namespace

int run_command(const std::vector<std::string>& arguments, Host& host) {
  try {
    Invocation invocation = parse_arguments(arguments);
    if (invocation.operands.empty()) resolve_device(invocation.options);
    const Options& options = invocation.options;
    if (options.command == Command::kNone) {
      Console().say(invocation.operands.at(0));
    } else if (options.command == Command::kGenerate) {
      run_generate(options, host);
    } else if (options.command == Command::kInspect) {
      run_inspect(options, host);
    } else if (options.command == Command::kAudit) {
      run_audit(options, host);
    } else if (options.command == Command::kCoordinator) {
      return coordinate(options, host);
    } else if (options.command == Command::kExport) {
      run_export(invocation, host);
    } else if (options.command == Command::kReport) {
      run_report(invocation);
    } else if (options.command == Command::kKeygen) {
      run_keygen(invocation);
    } else if (options.command == Command::kDoctor) {
      return host.run_doctor();
    } else {
      return run_on_ranks(options, host);
    }
    return 0;
  } catch (const std::exception&) {
    const Failure failure = current_failure();
    // The ranks have not met yet, and probably all have this error. The first rank of each host
    // prints it, and its launcher ends the others before they do.
    const std::string local_rank = environment_variable("LOCAL_RANK");
    if (!local_rank.empty() && local_rank != "0") std::this_thread::sleep_for(5s);
    print_error(failure.message);
    return failure.status;
  }
}

}  // namespace farspan

#include "frontends/cli/plan.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "base/error.h"
#include "base/text.h"
#include "comm/collectives.h"
#include "frontends/cli/find_model.h"
#include "frontends/cli/resolve.h"
#include "ops/matmul.h"
#include "planner/planner.h"
#include "runtime/tensor_memory.h"

namespace farspan {
namespace {

constexpr size_t kListedLayouts = 12;
constexpr double kBytesAMegabit = 1e6 / 8;

// The shortest of a few tries.
double seconds_of(int tries, const std::function<void()>& work) {
  double least = INFINITY;
  while (tries-- > 0) {
    const auto start = std::chrono::steady_clock::now();
    work();
    least = std::min(
        least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return least;
}

double of_slowest(const Group& ranks, double seconds) {
  return std::ranges::max(all_gather_numbers(ranks, {seconds}))[0];
}

// Times the three matmuls of a linear layer's forward and backward.
double measure_flops(const Group& ranks, c10::Device device, bool bf16) {
  const int64_t side = device.is_cpu() ? 1024 : 8192;
  const at::Tensor values =
      at::ones({side, side}, at::dtype(bf16 ? at::kBFloat16 : at::kFloat).device(device));
  const at::Tensor sum = values.to(at::kFloat, false, /*copy=*/true);
  barrier(ranks);
  const double seconds = seconds_of(8, [&] {
    matmul_into(sum, matmul_new(matmul_new(values, values.t()), values).t(), values, /*add=*/true);
    sum[0][0].item<float>();
  });
  return 6.0 * side * side * side / of_slowest(ranks, seconds);
}

// Each rank swaps messages with its counterparts on the hosts before and after its own.
void measure_link(const Group& ranks, Machines& machines) {
  const int hop = machines.ranks_per_host % ranks.size();
  const auto swap = [&](int64_t bytes, int tries) {
    const Outgoing out{at::zeros({bytes}, at::kByte), {}, {(ranks.rank() + hop) % ranks.size()}};
    const Incoming in{at::empty({bytes}, at::kByte), Wire::kExact, at::kByte,
                      (ranks.rank() + ranks.size() - hop) % ranks.size()};
    return of_slowest(ranks, seconds_of(tries, [&] {
                        ranks.exchange({out}, {in});
                        barrier(ranks);
                      }));
  };
  const double idle = swap(8, 8);
  machines.latency = idle / 2;
  int64_t bytes = 1 << 18;
  double seconds = swap(bytes, 1);
  while (seconds < 1 + idle && bytes < 1 << 27) {
    bytes *= 2;
    seconds = swap(bytes, 1);
  }
  machines.link =
      static_cast<double>(bytes) * machines.ranks_per_host / std::max(seconds - idle, seconds / 2);
}

Machines describe_machines(const Options& options, const Group& ranks, c10::Device device) {
  const auto or_else = [](double given, double fallback) { return given > 0 ? given : fallback; };
  const int local_ranks =
      static_cast<int>(std::ranges::count(ranks.members(), 0, &Group::Member::host));

  Machines machines{.gpus = options.device == "cuda"};
  machines.ranks = static_cast<int>(or_else(options.ranks, ranks.size()));
  machines.ranks_per_host =
      std::min(machines.ranks, static_cast<int>(or_else(options.ranks_per_host, local_ranks)));
  if (machines.ranks % machines.ranks_per_host != 0) {
    throw InputError("--ranks-per-host {} does not divide {} ranks", machines.ranks_per_host,
                     machines.ranks);
  }
  if (machines.gpus && device.is_cpu() && (options.gflops == 0 || options.memory_gb == 0)) {
    throw InputError(
        "there is no GPU here to measure; with --device cuda, give --gflops and --memory-gb");
  }
  machines.memory_bytes =
      or_else(options.memory_gb * 1e9, 0.9 * tensor_memory::capacity(device) /
                                           (device.is_cpu() ? machines.ranks_per_host : 1));
  // Ranks that will share this host share its cores.
  if (options.threads == 0 && machines.ranks_per_host > local_ranks)
    at::set_num_threads(std::max(1, at::get_num_threads() * local_ranks / machines.ranks_per_host));
  machines.flops = options.gflops > 0 ? options.gflops * 1e9
                                      : measure_flops(ranks, device, options.dtype == "bf16");
  machines.inside_host = kBytesAMegabit * or_else(options.host_mbit, machines.gpus ? 2e5 : 2e4);
  machines.link = kBytesAMegabit * options.link_mbit;
  machines.latency = options.latency_ms / 2e3;
  if (options.link_mbit > 0) return machines;
  machines.link = machines.inside_host;
  if (machines.ranks == machines.ranks_per_host) return machines;
  if (local_ranks == ranks.size()) {
    throw InputError(
        "give --link-mbit, or start farspan plan on the hosts as you would farspan train, and it "
        "measures their link; for ranks on one host, give --ranks-per-host {}",
        machines.ranks);
  }
  Machines started{.ranks_per_host = local_ranks};
  measure_link(ranks, started);
  machines.link = started.link;
  machines.latency = or_else(machines.latency, started.latency);
  return machines;
}

std::string flags_of(const Candidate& candidate) {
  const Layout& layout = candidate.layout;
  std::string flags;
  if (layout.tp > 1) flags += fmt::format("--tp {} ", layout.tp);
  if (layout.pp > 1) flags += fmt::format("--pp {} ", layout.pp);
  if (layout.zero > 0) flags += fmt::format("--zero {} ", layout.zero);
  if (layout.shard_ranks > 0) flags += fmt::format("--shard-ranks {} ", layout.shard_ranks);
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

std::string command_for(const Options& options, const Machines& machines,
                        const std::string& flags) {
  std::string command = "farspan train";
  for (const Option& option : option_table()) {
    std::string value = option.show(options);
    if (!option.is_for(Command::kPlan) || !option.is_for(Command::kTrain) ||
        value == option.show(Options()) || option.name == std::string("micro-batch"))
      continue;
    if (value.find_first_of(" '$*") == std::string::npos) std::erase(value, '"');
    command += fmt::format(" --{} {}", option.name, value);
  }
  command += fmt::format(" {} --data FILE --out DIR", flags);
  if (machines.ranks == machines.ranks_per_host)
    return fmt::format("{} --nproc {}", command, machines.ranks);
  return fmt::format(
      "torchrun --nnodes {} --nproc-per-node {} --rdzv-backend c10d --rdzv-endpoint "
      "FIRST_HOST:29400 --no-python {}",
      machines.ranks / machines.ranks_per_host, machines.ranks_per_host, command);
}

}  // namespace

void run_plan(const Options& given, const Mesh& mesh, Host& host, Console& console) {
  if (given.model.empty()) throw InputError("--model is required; see farspan plan --help");
  const JobInputs inputs = make_inputs(given, Layout(), model_of(given, {.weights = false}, host));
  const Job job = resolve_job(inputs);
  Options options = given;
  options.seq_len = inputs.options.seq_len;
  options.dtype = inputs.options.dtype;
  const Machines machines = describe_machines(options, mesh.world, mesh.context.device());
  console.say(
      fmt::format("{} ranks, {} per host, each with {} and {:.0f} GFLOP/s; links of {:.0f} Mbit/s, "
                  "{:.1f} ms round trip",
                  machines.ranks, machines.ranks_per_host, show_bytes(machines.memory_bytes),
                  machines.flops / 1e9, machines.link / kBytesAMegabit, machines.latency * 2e3));
  std::vector<Candidate> candidates = plan_layouts(
      job, machines, given.micro_batch > 0 ? std::optional(given.micro_batch) : std::nullopt);
  if (candidates.empty() && options.batch < machines.ranks) {
    throw InputError(
        "no layout of {} ranks both has a sample of --batch {} for each replica and is predicted "
        "to fit in {} each; raise --batch",
        machines.ranks, options.batch, show_bytes(machines.memory_bytes));
  }
  if (candidates.empty()) {
    throw InputError("no layout of {} ranks is predicted to fit in {} each; try {}", machines.ranks,
                     show_bytes(machines.memory_bytes), ways_to_fit(job.model));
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
                            flags_of(candidate)));
  }
  console.say("\n" + command_for(options, machines, flags_of(candidates[0])));
}

}  // namespace farspan

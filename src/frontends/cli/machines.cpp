#include "frontends/cli/machines.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>

#include "base/error.h"
#include "base/text.h"
#include "comm/collectives.h"
#include "frontends/cli/job_inputs.h"
#include "frontends/cli/speed.h"
#include "runtime/tensor_memory.h"

namespace farspan {
namespace {

constexpr double kBytesAMegabit = 1e6 / 8;

double or_else(double given, double fallback) {
  return given > 0 ? given : fallback;
}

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

// Collective. Each planned rank's value of a flag that takes one number, or one for each host.
std::vector<double> by_rank(const char* flag, const std::vector<double>& given,
                            const Machines& machines, const Group& ranks,
                            const std::function<double()>& measure) {
  barrier(ranks);
  std::vector<double> values;
  for (const std::vector<double>& theirs :
       all_gather_numbers(ranks, {given.empty() ? measure() : given[0]}))
    values.push_back(theirs[0]);
  if (given.size() <= 1) {
    if (ranks.size() != machines.ranks) values.assign(machines.ranks, std::ranges::min(values));
    return values;
  }
  const int hosts = machines.ranks / machines.ranks_per_host;
  if (std::ssize(given) != hosts) {
    throw InputError(
        "{} has {} numbers, but the plan is for {}; give one number, or one for each host", flag,
        given.size(), counted(hosts, "host"));
  }
  values.clear();
  for (const double value : given) values.insert(values.end(), machines.ranks_per_host, value);
  return values;
}

// Ranks that differ by less than measurements do are planned for as the least of them.
void set_ranks(Machines& machines, const std::vector<double>& memory_gb,
               const std::vector<double>& gflops) {
  machines.memory_bytes = 1e9 * std::ranges::min(memory_gb);
  machines.flops = 1e9 * std::ranges::min(gflops);
  const Layout replicas{.ranks = machines.ranks};
  if (replicas.by_speed(memory_gb).shares.empty() && replicas.by_speed(gflops).shares.empty())
    return;
  for (int rank = 0; rank < machines.ranks; ++rank)
    machines.unequal.push_back({1e9 * memory_gb[rank], 1e9 * gflops[rank]});
}

void add_cloud(Machines& machines, const Options& options) {
  if (options.cloud_gflops == 0 || options.cloud_memory_gb == 0 || options.link_mbit == 0 ||
      machines.ranks > 1) {
    throw InputError(
        "to plan a split, give --cloud-gflops, --cloud-memory-gb and --link-mbit, and describe the "
        "edge as one rank");
  }
  machines.unequal = {machines.of(0), {1e9 * options.cloud_memory_gb, 1e9 * options.cloud_gflops}};
  machines.ranks = 2;
}

}  // namespace

bool plans_a_split(const Options& options) {
  return options.cloud_gflops > 0 || options.cloud_memory_gb > 0;
}

Machines find_machines(const Options& options, const Group& ranks, c10::Device device) {
  const int local_ranks =
      static_cast<int>(std::ranges::count(ranks.members(), 0, &Group::Member::host));
  const auto listed_hosts =
      static_cast<int>(std::max(options.gflops.size(), options.memory_gb.size()));
  const auto per_host = static_cast<int>(or_else(options.ranks_per_host, local_ranks));

  Machines machines{.gpus = options.device == "cuda"};
  machines.ranks = static_cast<int>(
      or_else(options.ranks, listed_hosts > 1 ? listed_hosts * per_host : ranks.size()));
  machines.ranks_per_host = std::min(machines.ranks, per_host);
  if (machines.ranks % machines.ranks_per_host != 0) {
    throw InputError("--ranks-per-host {} does not divide {} ranks", machines.ranks_per_host,
                     machines.ranks);
  }
  if (machines.gpus && device.is_cpu() && (options.gflops.empty() || options.memory_gb.empty())) {
    throw InputError(
        "there is no GPU here to measure; with --device cuda, give --gflops and --memory-gb");
  }
  // Ranks that will share this host share its cores.
  if (options.threads == 0 && machines.ranks_per_host > local_ranks)
    at::set_num_threads(std::max(1, at::get_num_threads() * local_ranks / machines.ranks_per_host));
  const std::vector<double> memory_gb =
      by_rank("--memory-gb", options.memory_gb, machines, ranks, [&] {
        return 0.9e-9 * tensor_memory::capacity(device) /
               (device.is_cpu() ? machines.ranks_per_host : 1);
      });
  const std::vector<double> gflops = by_rank("--gflops", options.gflops, machines, ranks, [&] {
    return measure_flops(device, compute_dtype(options)) / 1e9;
  });
  set_ranks(machines, memory_gb, gflops);
  if (plans_a_split(options)) add_cloud(machines, options);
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

std::string describe_machines(const Machines& machines) {
  std::vector<std::string> ranks;
  for (int rank = 0; rank < (machines.unequal.empty() ? 1 : machines.ranks); ++rank) {
    const auto [memory_bytes, flops] = machines.of(rank);
    ranks.push_back(fmt::format("{} and {:.0f} GFLOP/s", show_bytes(memory_bytes), flops / 1e9));
  }
  return fmt::format(
      "{} ranks, {} per host{}; links of {:.0f} Mbit/s, {:.1f} ms round trip", machines.ranks,
      machines.ranks_per_host,
      ranks.size() == 1 ? ", each with " + ranks[0] : fmt::format(" ({})", show_by_rank(ranks)),
      machines.link / kBytesAMegabit, machines.latency * 2e3);
}

}  // namespace farspan

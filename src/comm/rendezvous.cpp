#include "comm/rendezvous.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>
#include <numeric>
#include <set>
#include <sstream>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "net/host.h"
#include "net/listener.h"

namespace farspan {
namespace {

// The watchdog tells a slow link from a stall, which a transport's time-out cannot.
constexpr std::chrono::hours kTransportTimeout{24 * 20};

}  // namespace

Rendezvous::Rendezvous(const LaunchEnv& env, BackendFactory& backends,
                       std::chrono::milliseconds timeout,
                       std::function<void(const AbortDecision&)> on_abort)
    : env_(env), backends_(backends), timeout_(timeout) {
  if (env.ranks > 1) connect();
  watchdog_ =
      std::make_unique<Watchdog>(Watchdog::Options{env.rank, env.ranks, interface_.address, timeout,
                                                   env.launcher, std::move(on_abort)},
                                 activity_);
  if (env.ranks == 1) return;
  hosts_ = number_hosts(share("host", host_identity()));
  start_watchdog();
  store_->setTimeout(kTransportTimeout);
}

Rendezvous::~Rendezvous() = default;

void Rendezvous::connect() {
  if (!env_.store_file.empty()) {
    store_ = c10::make_intrusive<c10d::FileStore>(env_.store_file, -1);
    return;
  }
  c10d::TCPStoreOptions options;
  options.port = env_.master.port;
  options.waitWorkers = false;
  options.timeout = timeout_;
  options.isServer = env_.rank == 0 && !env_.agent_serves;
  if (options.isServer)
    options.masterListenFd = env_.listener ? *env_.listener : listen_on(env_.master);
  const std::string address = wait_for_listener(env_.master, timeout_);
  store_ = c10::make_intrusive<c10d::PrefixStore>(
      "farspan/" + env_.attempt, c10::make_intrusive<c10d::TCPStore>(address, options));
  choose_interface(address);
}

// The master's name may resolve to loopback on the master itself. Its ranks then take the address
// at which other hosts have reached it.
void Rendezvous::choose_interface(const std::string& master_address) {
  const std::vector<std::string> reached = share("master", master_address);
  const auto routable = std::ranges::find_if_not(reached, names_loopback);
  const bool use_routable = names_loopback(master_address) && routable != reached.end();
  interface_ =
      env_.interface ? *env_.interface : route_to(use_routable ? *routable : master_address);
}

void Rendezvous::start_watchdog() {
  const std::string address = interface_.address;
  const std::vector<std::string> labels =
      share("label", host_name() + (names_loopback(address) ? "" : ", " + address));
  std::vector<std::string> host_labels;
  host_labels.reserve(hosts_.size());
  for (const int host : hosts_) host_labels.push_back(labels[host]);

  const std::string own =
      env_.rank == 0 ? fmt::format("{} {} {}", address, watchdog_->port(), watchdog_->token())
                     : "-";
  std::string leader_address;
  uint16_t port = 0;
  uint64_t token = 0;
  std::istringstream(share("watchdog", own)[0]) >> leader_address >> port >> token;
  watchdog_->start(leader_address, port, token, host_labels);
}

// Returns every rank's text on a topic, by rank.
std::vector<std::string> Rendezvous::share(const std::string& topic, const std::string& mine) {
  const auto key = [&](int rank) { return fmt::format("{}/{}", topic, rank); };
  const auto deadline = std::chrono::steady_clock::now() + timeout_;
  store_->set(key(env_.rank), mine);
  std::vector<int> absent(env_.ranks);
  std::iota(absent.begin(), absent.end(), 0);
  while (true) {
    std::erase_if(absent, [&](int rank) { return store_->check({key(rank)}); });
    if (absent.empty()) break;
    if (std::chrono::steady_clock::now() > deadline) {
      throw Error(
          "{} of {} did not join within --timeout {}; check that every rank was started, "
          "with the same MASTER_ADDR, MASTER_PORT and WORLD_SIZE",
          show_ranks(absent), env_.ranks, show_seconds(timeout_.count() / 1e3));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10 + absent.size()));
  }
  std::vector<std::string> all;
  all.reserve(env_.ranks);
  for (int rank = 0; rank < env_.ranks; ++rank) all.push_back(store_->get_to_str(key(rank)));
  return all;
}

int Rendezvous::local_world_size() const {
  return static_cast<int>(std::ranges::count(hosts_, hosts_[env_.rank]));
}

int Rendezvous::local_rank() const {
  return static_cast<int>(
      std::count(hosts_.begin(), hosts_.begin() + env_.rank, hosts_[env_.rank]));
}

RankContext Rendezvous::join(c10::Device device) {
  has_own_gpus_ = !device.is_cpu();
  if (env_.ranks > 1) {
    std::string own = device.is_cpu() ? "cpu" : backends_.identify_gpu(device);
    if (own.empty()) own = fmt::format("{} of host {}", device.str(), hosts_[env_.rank]);
    std::vector<std::string> gpus = share("device", own);
    const bool all_on_gpus = std::erase(gpus, "cpu") == 0;
    share_a_gpu_ = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
    has_own_gpus_ = all_on_gpus && !share_a_gpu_;
  }
  return RankContext(device, activity_);
}

Group Rendezvous::make_group(const RankContext& context, const std::string& name,
                             const std::vector<int>& world_ranks, GroupUse use) {
  if (world_ranks.size() == 1) return Group(context, env_.rank);
  std::vector<Group::Member> members;
  members.reserve(world_ranks.size());
  for (const int rank : world_ranks) members.push_back({rank, hosts_[rank]});
  const auto rank =
      static_cast<int>(std::ranges::find(world_ranks, env_.rank) - world_ranks.begin());
  const std::string key = fmt::format("{}/{}-{}", name, world_ranks.front(), world_ranks.back());
  const auto store = c10::make_intrusive<c10d::PrefixStore>(
      fmt::format("{}/{}", key, groups_made_[key]++), store_);

  context.enter("connect to the other ranks");
  const Activity::Waiting waiting = context.waiting();
  BackendOptions options{store, world_ranks, rank, interface_, kTransportTimeout};
  Group group(backends_.make_backend(options), members, context);
  if (!has_own_gpus_ || use != GroupUse::kDeviceCollectives || !backends_.has_nccl()) return group;

  // A run that begins again makes its groups again. The old communicator holds memory on the GPU,
  // and its last collectives may never end.
  c10::intrusive_ptr<c10d::Backend>& nccl = nccl_backends_[key];
  if (nccl) nccl->abort();
  options.store = c10::make_intrusive<c10d::PrefixStore>("nccl", store);
  options.nccl_device = context.device();
  nccl = backends_.make_backend(options);
  return group.with_nccl(nccl);
}

void Rendezvous::shut_down() {
  const Activity::Waiting waiting(*activity_);
  for (const auto& [name, backend] : nccl_backends_) backend->shutdown();
}

}  // namespace farspan

#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "comm/backend_factory.h"
#include "comm/group.h"
#include "comm/launch_env.h"
#include "runtime/watchdog/watchdog.h"

namespace farspan {

// The ranks of a site find each other through a c10d store, start their watchdogs, and can then
// make process groups. It is the counterpart of torch.distributed.init_process_group.
class Rendezvous {
 public:
  // Throws, and names the rank, if one has not joined within `timeout`.
  Rendezvous(const LaunchEnv& env, BackendFactory& backends, std::chrono::milliseconds timeout,
             std::function<void(const AbortDecision&)> on_abort);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  ~Rendezvous();

  Watchdog& watchdog() { return *watchdog_; }
  const Interface& interface() const { return interface_; }
  int local_rank() const;
  int local_world_size() const;

  // Collective. Tells the other ranks that this one computes on `device`, and returns its context.
  RankContext join(c10::Device device);
  // NCCL refuses ranks that share a GPU, so their tensors then go through host memory.
  bool ranks_share_a_gpu() const { return share_a_gpu_; }
  bool ranks_have_own_gpus() const { return has_own_gpus_; }

  // With `context` bound, this is a GroupFactory.
  Group make_group(const RankContext& context, const std::string& name,
                   const std::vector<int>& world_ranks, GroupUse use);

  // Call it after a job that has succeeded. NCCL warns about backends that are only destroyed.
  void shut_down();

 private:
  void connect();
  void choose_interface(const std::string& master_address);
  void start_watchdog();
  std::vector<std::string> share(const std::string& topic, const std::string& mine);

  LaunchEnv env_;
  BackendFactory& backends_;
  std::chrono::milliseconds timeout_;
  std::shared_ptr<Activity> activity_ = std::make_shared<Activity>();
  c10::intrusive_ptr<c10d::Store> store_;
  Interface interface_{"lo", "127.0.0.1", true};
  std::vector<int> hosts_{0};               // by rank; see number_hosts()
  std::map<std::string, int> groups_made_;  // by name, since a run may begin again
  bool share_a_gpu_ = false;
  bool has_own_gpus_ = false;
  std::map<std::string, c10::intrusive_ptr<c10d::Backend>> nccl_backends_;  // by name
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace farspan

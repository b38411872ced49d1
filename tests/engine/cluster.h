#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/group.h"

namespace c10d {
class Backend;
}

namespace farspan {

struct Rank {
  int index;
  RankContext context;
  Group world;
  GroupFactory make_group;
};

// One rank's part in one all-to-all.
struct Transfer {
  std::string purpose;  // of the group
  int from;
  std::vector<int64_t> bytes_to;  // by rank of the job
};

// Devices for a cluster's ranks; see tests/device/.
struct Gpus {
  using Wrap = std::function<c10::intrusive_ptr<c10d::Backend>(c10::intrusive_ptr<c10d::Backend>)>;

  std::function<c10::Device()> open_next;
  // If set, it gives a rank the function that turns its backends into NCCL's.
  std::function<Wrap(c10::Device)> nccl_on;
};

// A job whose ranks are threads, over a backend as strict as NCCL: a group's calls match by order
// alone, and sizes that disagree or a strided tensor fail on every rank.
class Cluster {
 public:
  using Body = std::function<void(const Rank&)>;

  // Each rank has a host of its own.
  explicit Cluster(int ranks);
  // `hosts` is by rank. A call that is not matched within `patience` fails.
  explicit Cluster(std::vector<int> hosts,
                   std::chrono::milliseconds patience = std::chrono::seconds(30));

  int size() const;
  // From now on its backends call themselves nccl2, so the engine uses their own collectives.
  void offer_nccl_collectives() const;
  // From now on each rank has a GPU. `gpus` must outlive the cluster.
  void use(const Gpus& gpus) const;

  // Runs `body` on every rank. A rank that throws wakes the others, and its error is thrown here.
  void run(const Body& body) const;
  // Likewise, but returns each rank's error; empty for one that had none.
  std::vector<std::string> errors_of(const Body& body) const;

  c10::intrusive_ptr<c10d::Backend> backend(const std::string& purpose,
                                            const std::vector<int>& ranks, int rank) const;

  // These may be called while the ranks run. An empty `purpose` stands for every group.
  int64_t calls(int rank, const std::string& purpose = "") const;
  int64_t bytes(int from, int to) const;
  int64_t bytes_from(int rank, const std::string& purpose = "") const;
  int64_t bytes_between_hosts() const;
  // False if the rank has not made so many calls within the patience.
  bool await_calls(int rank, int64_t count) const;

  struct State;

 private:
  int64_t total(const std::function<int64_t(const Transfer&)>& amount) const;

  std::shared_ptr<State> state_;
};

// 0, 1, ..., count - 1.
std::vector<int> first_ranks(int count);

}  // namespace farspan

#include "engine/cluster.h"

#include <ATen/Parallel.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>
#include <utility>

#include "base/error.h"

namespace farspan {
namespace {

// One rank's arguments to an all-to-all. Sizes are in bytes, by rank of the group.
struct Offer {
  at::Tensor received;
  at::Tensor sent;
  std::vector<int64_t> sizes_in;
  std::vector<int64_t> sizes_out;
};

// Where the ranks of one group meet, once for each call.
struct Meeting {
  std::map<int, Offer> offers;
  int64_t completed = 0;
  std::string fault;  // once set, the group is broken for good
  std::condition_variable changed;
};

int64_t sum_of_first(const std::vector<int64_t>& sizes, size_t count) {
  return std::accumulate(sizes.begin(), sizes.begin() + count, int64_t{0});
}

std::string fault_of(const std::map<int, Offer>& offers) {
  for (const auto& [rank, offer] : offers) {
    if (!offer.sent.is_cpu() || !offer.received.is_cpu())
      return fmt::format("rank {} gave a tensor on a GPU", rank);
    if (!offer.sent.is_contiguous() || !offer.received.is_contiguous()) {
      return fmt::format("rank {} gave a strided tensor", rank);
    }
    const auto tiles = [&](const std::vector<int64_t>& sizes, const at::Tensor& tensor) {
      return sizes.size() == offers.size() && tensor.scalar_type() == at::kByte &&
             sum_of_first(sizes, sizes.size()) == tensor.numel();
    };
    if (!tiles(offer.sizes_in, offer.received) || !tiles(offer.sizes_out, offer.sent)) {
      return fmt::format("the sizes of rank {} do not tile its bytes", rank);
    }
  }
  for (const auto& [from, sender] : offers) {
    for (const auto& [to, receiver] : offers) {
      if (sender.sizes_out[to] == receiver.sizes_in[from]) continue;
      return fmt::format("rank {} sends {} bytes, and rank {} expects {}", from,
                         sender.sizes_out[to], to, receiver.sizes_in[from]);
    }
  }
  return "";
}

void deliver(const std::map<int, Offer>& offers) {
  for (const auto& [from, sender] : offers) {
    for (const auto& [to, receiver] : offers) {
      if (sender.sizes_out[to] == 0) continue;
      std::memcpy(receiver.received.data_ptr<uint8_t>() + sum_of_first(receiver.sizes_in, from),
                  sender.sent.data_ptr<uint8_t>() + sum_of_first(sender.sizes_out, to),
                  sender.sizes_out[to]);
    }
  }
}

}  // namespace

// Shared with the backends, which an abandoned worker may keep beyond the test.
struct Cluster::State {
  std::vector<int> hosts;
  std::chrono::milliseconds patience;
  bool as_nccl = false;
  const Gpus* gpus = nullptr;
  std::mutex mutex;
  std::map<std::pair<std::string, std::vector<int>>, Meeting> groups;
  std::vector<Transfer> transfers;
  std::condition_variable recorded;
  std::string first_error;

  void record(const std::string& purpose, const std::vector<int>& ranks, int rank,
              const Offer& offer) {
    Transfer transfer{purpose, ranks[rank], std::vector<int64_t>(hosts.size())};
    for (size_t i = 0; i < offer.sizes_out.size(); ++i) {
      transfer.bytes_to[ranks.at(i)] = offer.sizes_out[i];
    }
    transfers.push_back(std::move(transfer));
    recorded.notify_all();
  }

  void meet(const std::string& purpose, const std::vector<int>& ranks, int rank, Offer offer) {
    std::unique_lock lock(mutex);
    record(purpose, ranks, rank, offer);
    Meeting& group = groups[{purpose, ranks}];
    const int64_t call = group.completed;
    const auto broken = [&] { return !group.fault.empty() || !first_error.empty(); };

    if (!group.offers.emplace(rank, std::move(offer)).second && !broken()) {
      group.fault = fmt::format("two threads of rank {} use the group at once", rank);
    }
    if (!broken() && group.offers.size() == ranks.size()) {
      group.fault = fault_of(group.offers);
      if (!broken()) {
        deliver(group.offers);
        group.offers.clear();
        ++group.completed;
      }
    }
    if (!group.changed.wait_for(lock, patience,
                                [&] { return group.completed > call || broken(); })) {
      group.fault = fmt::format("call {} of the group '{}' was never matched", call, purpose);
    }
    if (group.offers.empty() || broken()) group.changed.notify_all();
    if (group.completed > call) return;
    throw Error("{}", group.fault.empty() ? "another rank has failed" : group.fault);
  }

  void fail(const std::string& error) {
    const std::scoped_lock lock(mutex);
    if (first_error.empty()) first_error = error;
    for (auto& [key, group] : groups) group.changed.notify_all();
  }
};

namespace {

struct FinishedWork : c10d::Work {
  FinishedWork() { finish(); }
};

class ThreadBackend : public c10d::Backend {
 public:
  ThreadBackend(std::shared_ptr<Cluster::State> state, std::string purpose, std::vector<int> ranks,
                int world_rank)
      : Backend(std::ranges::find(ranks, world_rank) - ranks.begin(), std::ssize(ranks)),
        state_(std::move(state)),
        purpose_(std::move(purpose)),
        ranks_(std::move(ranks)) {}

  // NOLINTNEXTLINE(readability-const-return-type): as c10d declares it
  const std::string getBackendName() const override {
    return state_->as_nccl ? "nccl2" : "threads";
  }

  c10::intrusive_ptr<c10d::Work> _allgather_base(
      at::Tensor& whole, at::Tensor& mine, const c10d::AllgatherOptions& /*unused*/) override {
    return swap_equal(whole, mine.repeat(getSize()));
  }

  c10::intrusive_ptr<c10d::Work> _reduce_scatter_base(
      at::Tensor& mine, at::Tensor& whole, const c10d::ReduceScatterOptions& /*unused*/) override {
    const at::Tensor terms = at::empty_like(whole);
    auto work = swap_equal(terms, whole);
    mine.copy_(terms.view({getSize(), -1}).sum(0));
    return work;
  }

  c10::intrusive_ptr<c10d::Work> allreduce(Tensors& tensors,
                                           const c10d::AllreduceOptions& /*unused*/) override {
    at::Tensor whole = tensors.at(0).repeat(getSize());
    return _reduce_scatter_base(tensors[0], whole, {});
  }

  c10::intrusive_ptr<c10d::Work> alltoall_base(at::Tensor& received, at::Tensor& sent,
                                               std::vector<int64_t>& sizes_in,
                                               std::vector<int64_t>& sizes_out,
                                               const c10d::AllToAllOptions& /*unused*/) override {
    state_->meet(purpose_, ranks_, getRank(), {received, sent, sizes_in, sizes_out});
    return c10::make_intrusive<FinishedWork>();
  }

 private:
  c10::intrusive_ptr<c10d::Work> swap_equal(const at::Tensor& received, const at::Tensor& sent) {
    const std::vector<int64_t> sizes(getSize(), sent.nbytes() / getSize());
    state_->meet("collectives of " + purpose_, ranks_, getRank(),
                 {received.view(at::kByte), sent.view(at::kByte), sizes, sizes});
    return c10::make_intrusive<FinishedWork>();
  }

  std::shared_ptr<Cluster::State> state_;
  std::string purpose_;
  std::vector<int> ranks_;
};

}  // namespace

std::vector<int> first_ranks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

Cluster::Cluster(int ranks) : Cluster(first_ranks(ranks)) {}

Cluster::Cluster(std::vector<int> hosts, std::chrono::milliseconds patience)
    : state_(std::make_shared<State>()) {
  state_->hosts = std::move(hosts);
  state_->patience = patience;
  if (at::get_num_threads() > 1) at::set_num_threads(1);
}

void Cluster::offer_nccl_collectives() const {
  state_->as_nccl = true;
}

void Cluster::use(const Gpus& gpus) const {
  state_->gpus = &gpus;
}

int Cluster::size() const {
  return static_cast<int>(state_->hosts.size());
}

c10::intrusive_ptr<c10d::Backend> Cluster::backend(const std::string& purpose,
                                                   const std::vector<int>& ranks, int rank) const {
  return c10::make_intrusive<ThreadBackend>(state_, purpose, ranks, rank);
}

std::vector<std::string> Cluster::errors_of(const Body& body) const {
  std::vector<std::string> errors(size());
  const auto serve = [&](int index) {
    at::init_num_threads();
    const Gpus* gpus = state_->gpus;
    const RankContext context(gpus != nullptr ? gpus->open_next() : c10::kCPU);
    const Gpus::Wrap as_nccl =
        gpus != nullptr && gpus->nccl_on ? gpus->nccl_on(context.device()) : nullptr;
    const GroupFactory factory = [&](const std::string& purpose, const std::vector<int>& ranks,
                                     GroupUse use) {
      std::vector<Group::Member> members;
      members.reserve(ranks.size());
      for (const int rank : ranks) members.push_back({rank, state_->hosts.at(rank)});
      if (!as_nccl || use != GroupUse::kDeviceCollectives)
        return Group(backend(purpose, ranks, index), members, context);
      return Group(backend("host of " + purpose, ranks, index), members, context)
          .with_nccl(as_nccl(backend(purpose, ranks, index)));
    };
    try {
      body(
          {index, context, factory("job", first_ranks(size()), GroupUse::kHostTransfers), factory});
    } catch (const std::exception& error) {
      errors[index] = error.what();
      state_->fail(fmt::format("rank {}: {}", index, error.what()));
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(size());
  for (int index = 0; index < size(); ++index) threads.emplace_back(serve, index);
  for (std::thread& thread : threads) thread.join();
  return errors;
}

void Cluster::run(const Body& body) const {
  errors_of(body);
  const std::scoped_lock lock(state_->mutex);
  if (!state_->first_error.empty()) throw Error("{}", state_->first_error);
}

int64_t Cluster::total(const std::function<int64_t(const Transfer&)>& amount) const {
  const std::scoped_lock lock(state_->mutex);
  int64_t sum = 0;
  for (const Transfer& transfer : state_->transfers) sum += amount(transfer);
  return sum;
}

int64_t Cluster::calls(int rank, const std::string& purpose) const {
  return total([&](const Transfer& transfer) {
    return transfer.from == rank && (purpose.empty() || transfer.purpose == purpose) ? 1 : 0;
  });
}

int64_t Cluster::bytes(int from, int to) const {
  return total(
      [&](const Transfer& transfer) { return transfer.from == from ? transfer.bytes_to[to] : 0; });
}

int64_t Cluster::bytes_from(int rank, const std::string& purpose) const {
  return total([&](const Transfer& transfer) {
    const bool counts = transfer.from == rank && (purpose.empty() || transfer.purpose == purpose);
    return counts ? sum_of_first(transfer.bytes_to, size()) : 0;
  });
}

int64_t Cluster::bytes_between_hosts() const {
  int64_t sum = 0;
  for (int from = 0; from < size(); ++from) {
    for (int to = 0; to < size(); ++to) {
      if (state_->hosts[from] != state_->hosts[to]) sum += bytes(from, to);
    }
  }
  return sum;
}

bool Cluster::await_calls(int rank, int64_t count) const {
  std::unique_lock lock(state_->mutex);
  return state_->recorded.wait_for(lock, state_->patience, [&] {
    return std::ranges::count(state_->transfers, rank, &Transfer::from) >= count;
  });
}

}  // namespace farspan

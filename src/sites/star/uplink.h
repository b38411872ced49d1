#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <optional>

#include "comm/worker.h"
#include "sites/peer.h"
#include "sites/star/messages.h"
#include "sites/star/terms.h"
#include "sites/star/transfer.h"

namespace farspan::star {

// A site's side of the rounds. A worker gathers, encodes and sends each update while the site
// computes. Every method is collective, and those that receive may throw PeerLost.
class Uplink {
 public:
  using TakeSlice = std::function<void(size_t slice, const at::Tensor& values)>;

  // `stop_signal` returns the number of one that this rank has had, or 0. A wait for the
  // coordinator then ends after a few seconds, as if the link were down.
  Uplink(const Peer& peer, const Terms& terms, const ShardedModel& model,
         std::shared_ptr<WireStats> stats, std::function<int()> stop_signal);

  const FragmentTransfer& transfer() const { return shared_->transfer; }

  // Says that this site is ready, and fills `state` with as much as the coordinator sends.
  StartMessage start(const std::vector<StatePart>& state);
  // Replaces `values` by the coordinator's next copy of all trained tensors.
  void receive_state(const SliceValues& values);

  // An update is these three in turn. `values` must stay as they are until the verdict, once the
  // tasks in `after` are done.
  void announce(const Announcement& announcement);
  void send_fragment(size_t fragment, std::shared_ptr<const SliceValues> values,
                     std::vector<Work> after = {});
  void report(const Report& report);

  struct News {
    bool is_called = false;
    std::optional<Verdict> verdict;
  };
  // What has arrived for the round that ends at `step`.
  News poll(int64_t step);
  Verdict await_verdict(int64_t step);
  // After a verdict, this gives `take` the sum if that is applied, and begins the next round.
  void take_sum(const Verdict& verdict, const TakeSlice& take);

 private:
  // What the worker's tasks use. The main thread touches `answer` only while the worker is idle.
  struct Shared {
    Shared(Peer coordinator, FragmentTransfer fragments, Wire chosen,
           std::shared_ptr<WireStats> counts);
    // On rank 0, takes what has arrived of the answer. A failure is kept for the main thread.
    void absorb(std::chrono::milliseconds patience);

    Peer peer;
    FragmentTransfer transfer;
    Wire wire;
    std::shared_ptr<WireStats> stats;
    UpdateShape shape;
    AnswerReader answer{shape};
    std::exception_ptr failure;
  };

  void submit(std::function<void(Shared&)> task);
  News share_news(int64_t step, bool waits);
  // On rank 0.
  void wait_until(const std::function<bool()>& has_arrived) const;
  std::string receive(MessageKind kind, int64_t bytes) const;

  std::shared_ptr<Shared> shared_;
  std::function<int()> stop_signal_;
  Work work_;
  CommWorker worker_;
};

}  // namespace farspan::star

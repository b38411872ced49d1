#include "parallel/pipeline/channel.h"

#include <ATen/ops/empty.h>

#include <deque>
#include <mutex>
#include <utility>

#include "comm/worker.h"

namespace farspan {
namespace {

class RankChannel final : public Channel {
 public:
  // A receive is posted long before it is needed, so its wait must not count as the rank's.
  RankChannel(const RankContext& context, const Group& pair, HopFormat format)
      : rank_(context),
        context_(context.background()),
        pair_(pair.with_context(context_)),
        format_(std::move(format)),
        worker_(context_) {}

  void send(Tensors tensors) override {
    std::vector<Outgoing> outgoing;
    outgoing.reserve(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i)
      outgoing.push_back({std::move(tensors[i]), format_.codec_of(i), {1 - pair_.rank()}});
    last_ = worker_.submit(
        "send", [pair = pair_, outgoing = std::move(outgoing)] { pair.exchange(outgoing, {}); });
  }

  PendingReceive expect(int64_t tokens) override {
    const auto receive = std::make_shared<std::packaged_task<Received()>>(
        [pair = pair_, format = format_, device = context_.device(), tokens] {
          Tensors tensors;
          std::vector<Incoming> incoming;
          for (size_t i = 0; i < format.tensors.size(); ++i) {
            const auto [features, dtype, is_exact] = format.tensors[i];
            tensors.push_back(at::empty({tokens, features}, at::dtype(dtype).device(device)));
            incoming.push_back(
                {tensors.back(), format.codec_of(i).encoding(), dtype, 1 - pair.rank()});
          }
          pair.exchange({}, incoming);
          return Received{tensors};
        });
    PendingReceive expected = receive->get_future();
    last_ = worker_.submit("receive", [receive] { (*receive)(); });
    return expected;
  }

  void flush() override {
    last_.wait();
    rank_.counters().sent_bytes += context_.counters().sent_bytes.exchange(0);
    rank_.counters().saved_bytes += context_.counters().saved_bytes.exchange(0);
  }

 private:
  RankContext rank_;
  RankContext context_;
  Group pair_;
  HopFormat format_;
  Work last_;
  CommWorker worker_;
};

class LocalChannel final : public Channel {
 public:
  void send(Tensors tensors) override {
    const std::scoped_lock lock(mutex_);
    if (unsent_.empty()) unclaimed_.push_back(unsent_.emplace_back().get_future());
    unsent_.front().set_value({std::move(tensors)});
    unsent_.pop_front();
  }

  PendingReceive expect(int64_t /*tokens*/) override {
    const std::scoped_lock lock(mutex_);
    if (unclaimed_.empty()) return unsent_.emplace_back().get_future();
    PendingReceive expected = std::move(unclaimed_.front());
    unclaimed_.pop_front();
    return expected;
  }

  void flush() override {}

 private:
  std::mutex mutex_;
  std::deque<std::promise<Received>> unsent_;
  std::deque<PendingReceive> unclaimed_;
};

}  // namespace

std::shared_ptr<Channel> make_channel(const RankContext& context, const Group& pair,
                                      HopFormat format) {
  return std::make_shared<RankChannel>(context, pair, std::move(format));
}

std::shared_ptr<Channel> make_local_channel() {
  return std::make_shared<LocalChannel>();
}

}  // namespace farspan

#include "sites/star/uplink.h"

#include <array>
#include <numeric>
#include <utility>

#include "base/console.h"
#include "base/text.h"
#include "sites/link/frame.h"

namespace farspan::star {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::milliseconds kPollInterval = 100ms;
// Long enough for a round that is nearly over, and short enough for any scheduler.
constexpr std::chrono::seconds kWaitAfterSignal = 5s;

Group own_group(const Mesh& mesh) {
  if (mesh.world.size() == 1) return mesh.world;
  std::vector<int> ranks(mesh.world.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return mesh.factory("uplink", ranks, GroupUse::kHostTransfers);
}

[[noreturn]] void throw_halt(const std::string& reason) {
  throw PeerLost("the coordinator has stopped the run: {}", reason);
}

}  // namespace

Uplink::Shared::Shared(Peer coordinator, FragmentTransfer fragments, Wire chosen,
                       std::shared_ptr<WireStats> counts)
    : peer(std::move(coordinator)),
      transfer(std::move(fragments)),
      wire(chosen),
      stats(std::move(counts)),
      shape{transfer.plan().encoded_sizes(wire), transfer.plan().tensors.size()} {}

void Uplink::Shared::absorb(std::chrono::milliseconds patience) {
  try {
    while (!failure && !answer.verdict) {
      std::optional<Message> message =
          peer.link().try_receive(answer.rules(), std::exchange(patience, {}));
      if (!message) return;
      answer.take(*std::move(message));
      if (answer.halt) throw_halt(*answer.halt);
    }
  } catch (const Error&) {
    failure = std::current_exception();
  }
}

Uplink::Uplink(const Peer& peer, const Terms& terms, const ShardedModel& model,
               std::shared_ptr<WireStats> stats, std::function<int()> stop_signal)
    : shared_(std::make_shared<Shared>(
          peer, FragmentTransfer(FragmentPlan(terms.tensors), model, own_group(model.mesh())),
          terms.wire, std::move(stats))),
      stop_signal_(std::move(stop_signal)),
      worker_(peer.context()) {}

void Uplink::wait_until(const std::function<bool()>& has_arrived) const {
  const Activity::Waiting waiting = shared_->peer.context().waiting();
  auto deadline = std::chrono::steady_clock::time_point::max();
  while (!has_arrived()) {
    const auto now = std::chrono::steady_clock::now();
    if (stop_signal_() != 0) deadline = std::min(deadline, now + kWaitAfterSignal);
    if (now > deadline) throw LinkDown("this site was told to stop");
  }
}

std::string Uplink::receive(MessageKind kind, int64_t bytes) const {
  const std::array rules{MessageRule{kind, bytes},
                         MessageRule{MessageKind::kHalt, 0, kMostHaltBytes}};
  Message message{kind};
  wait_until([&] {
    std::optional<Message> next = shared_->peer.link().try_receive(rules, kPollInterval);
    if (!next) return false;
    message = *std::move(next);
    return true;
  });
  if (message.kind == MessageKind::kHalt) throw_halt(printable(message.payload));
  return std::move(message.payload);
}

StartMessage Uplink::start(const std::vector<StatePart>& state) {
  const Peer& peer = shared_->peer;
  peer.context().enter("wait for the coordinator");
  peer.send(MessageKind::kReady, "");
  constexpr std::array kRoles{StateRole::kWeight, StateRole::kFirstMoment,
                              StateRole::kSecondMoment};
  const StartMessage start = decode_start(peer.broadcast([&] {
    std::string bytes = receive(MessageKind::kStart, StartMessage::kBytes);
    decode_start(bytes);  // so that a fault is found here, and reaches all ranks alike
    return bytes;
  }));
  for (size_t role = 0; role < start.roles; ++role)
    receive_state(values_of(state, kRoles.at(role)));
  return start;
}

void Uplink::receive_state(const SliceValues& values) {
  const Peer& peer = shared_->peer;
  peer.context().enter("receive the coordinator's state");
  const auto fragment_at = [&](size_t index) {
    const Fragment& fragment = transfer().plan().fragments[index];
    at::Tensor whole;
    peer.broadcast([&] {
      whole = decode_fragment(
          fragment, Wire::kExact,
          receive(MessageKind::kWeights, encoded_bytes(Wire::kExact, fragment.values)));
      return std::string();
    });
    return whole;
  };
  transfer().scatter(fragment_at, [&](size_t slice, const at::Tensor& received) {
    store(values.at(slice), received);
  });
}

void Uplink::submit(std::function<void(Shared&)> task) {
  work_ = worker_.submit("send the update",
                         [shared = shared_, task = std::move(task)] { task(*shared); });
}

void Uplink::announce(const Announcement& announcement) {
  submit([bytes = encode(announcement)](const Shared& shared) {
    shared.peer.send(MessageKind::kAnnouncement, bytes);
  });
}

void Uplink::send_fragment(size_t fragment, std::shared_ptr<const SliceValues> values,
                           std::vector<Work> after) {
  submit([fragment, values = std::move(values), after = std::move(after)](Shared& shared) {
    for (const Work& work : after) work.wait_in_task();
    const at::Tensor whole = shared.transfer.gather(fragment, *values);
    if (!whole.defined()) return;
    const Activity::Waiting waiting = shared.peer.context().waiting();
    shared.peer.send(MessageKind::kUpdate,
                     encode_fragment(shared.transfer.plan().fragments[fragment], shared.wire, whole,
                                     shared.stats.get()));
    shared.absorb({});  // or the sums would stop at the link's window
  });
}

void Uplink::report(const Report& report) {
  submit([bytes = encode(report)](const Shared& shared) {
    shared.peer.send(MessageKind::kReport, bytes);
  });
}

Uplink::News Uplink::share_news(int64_t step, bool waits) {
  Shared& shared = *shared_;
  // The first byte says whether the site is called, and a verdict follows if there is one.
  const std::string text = shared.peer.broadcast([&] {
    if (!work_.done()) return std::string(1, 0);
    const auto has_verdict = [&] {
      shared.absorb(waits ? kPollInterval : 0ms);
      if (shared.failure) std::rethrow_exception(shared.failure);
      return shared.answer.verdict.has_value();
    };
    waits ? wait_until(has_verdict) : static_cast<void>(has_verdict());
    return (shared.answer.is_called ? '\1' : '\0') + shared.answer.verdict.value_or("");
  });
  if (text.size() == 1) return {text[0] != 0};
  work_.wait();
  Verdict verdict = decode_verdict(std::string_view(text).substr(1), shared.shape.tensors);
  if (verdict.step != step)
    throw PeerLost("the coordinator ended a round at step {}, and this site at {}", verdict.step,
                   step);
  if (verdict.is_refused) {
    Console(shared.peer.ranks().rank() != 0)
        .warn(fmt::format(
            "the coordinator refused this site's update for step {}: it is not finite", step));
  }
  return {false, std::move(verdict)};
}

Uplink::News Uplink::poll(int64_t step) {
  return share_news(step, /*waits=*/false);
}

Verdict Uplink::await_verdict(int64_t step) {
  const RankContext& context = shared_->peer.context();
  work_.wait();
  context.enter("wait for the other sites");
  const StallTimer stall(context);
  return share_news(step, /*waits=*/true).verdict.value_or(Verdict());
}

void Uplink::take_sum(const Verdict& verdict, const TakeSlice& take) {
  Shared& shared = *shared_;
  const AnswerReader answer = std::exchange(shared.answer, AnswerReader(shared.shape));
  if (!verdict.is_applied) return;
  const auto fragment_at = [&](size_t index) {
    if (answer.sums.empty()) return at::Tensor();  // on the other ranks
    return decode_fragment(transfer().plan().fragments[index], shared.wire, answer.sums[index]);
  };
  transfer().scatter(fragment_at, take);
}

}  // namespace farspan::star

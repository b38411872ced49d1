#include "sites/peer.h"

#include <algorithm>
#include <utility>

#include "comm/collectives.h"
#include "sites/link/frame.h"

namespace farspan {
namespace {

// The first letter of what rank 0 passes on. A message or an error's text follows.
enum class Outcome : char {
  kDone = '+',
  kRestarted = 'r',
  kDown = 'd',
  kRefused = 'i',
  kFailed = 'f'
};

}  // namespace

Peer::Peer(RankContext context, Group ranks, SiteRole role, std::shared_ptr<SiteLink> link)
    : context_(std::move(context)), ranks_(std::move(ranks)), role_(role), link_(std::move(link)) {}

void Peer::await_session() const {
  context_.set_step(0);
  context_.enter(fmt::format("wait for {} to connect", name()));
  broadcast([&] {
    link_->await_peer();
    return std::string();
  });
  exchange_failure(nullptr);
}

std::optional<BackgroundStream> Peer::open_background() const {
  return link_ ? std::optional(link_->open_background()) : std::nullopt;
}

bool Peer::has_missed_nothing() const {
  const std::exception_ptr error = exchange_failure(nullptr);
  exchange_failure(error);
  return all_gather_numbers(ranks_, {error ? 1.0 : 0.0})[0][0] == 0;
}

// The link's failures are sticky, so receive() will also throw what is caught here.
void Peer::send(MessageKind kind, std::string_view payload) const {
  if (!link_) return;
  try {
    link_->send(kind, payload);
    context_.counters().sent_bytes += std::ssize(payload);
  } catch (const Error&) {
    exchange_failure(std::current_exception());
  }
}

std::optional<std::string> Peer::try_receive(MessageKind kind, int64_t bytes) const {
  try {
    return link_->receive(kind, bytes, bytes);
  } catch (const Error&) {
    exchange_failure(std::current_exception());
    return std::nullopt;
  }
}

std::exception_ptr Peer::exchange_failure(std::exception_ptr error) const {
  const std::scoped_lock lock(failure_->mutex);
  return std::exchange(failure_->error, std::move(error));
}

std::string Peer::broadcast(const std::function<std::string()>& on_first_rank) const {
  const auto tell = [](Outcome outcome, const std::string& text) {
    return static_cast<char>(outcome) + text;
  };
  std::string text;
  try {
    if (link_) text = tell(Outcome::kDone, on_first_rank());
  } catch (const PeerRestarted&) {
    const bool may_be_left_out = role_ == SiteRole::kMember;
    text = tell(Outcome::kRestarted,
                fmt::format("{} has stopped or restarted{}", name(),
                            may_be_left_out ? ", or gone on without this site" : ""));
  } catch (const LinkDown& error) {
    text = tell(Outcome::kDown, error.what());
  } catch (const InputError& error) {
    text = tell(Outcome::kRefused, error.what());
  } catch (const protocol::ProtocolError& error) {
    text =
        tell(Outcome::kFailed, fmt::format("{} broke the protocol: it {}", name(), error.what()));
  } catch (const Error& error) {
    text = tell(Outcome::kFailed, error.what());
  }
  text = all_gather_text(ranks_, text)[0];
  const auto outcome = static_cast<Outcome>(text.at(0));
  text.erase(0, 1);
  if (outcome == Outcome::kRestarted) throw PeerRestarted("{}", text);
  if (outcome == Outcome::kDown) throw LinkDown("{}", text);
  if (outcome == Outcome::kRefused) throw InputError("{}", text);
  if (outcome == Outcome::kFailed) throw PeerLost("{}", text);
  return text;
}

std::string Peer::receive(MessageKind kind, int64_t least, int64_t most) const {
  context_.enter(fmt::format("wait for {}", name()));
  const StallTimer stall(context_);
  return broadcast([&] {
    const Activity::Waiting waiting = context_.waiting();
    return link_->receive(kind, least, most);
  });
}

void Peer::check() const {
  broadcast([&] {
    if (const std::exception_ptr error = exchange_failure(nullptr)) std::rethrow_exception(error);
    return std::string();
  });
}

OptionalNumbers Peer::exchange(const OptionalNumbers& numbers) const {
  std::vector<double> packed = pack_numbers(numbers);
  const size_t bytes = packed.size() * sizeof(double);
  send(MessageKind::kStatistics, {reinterpret_cast<const char*>(packed.data()), bytes});
  std::ranges::copy(receive(MessageKind::kStatistics, bytes, bytes),
                    reinterpret_cast<char*>(packed.data()));
  return unpack_numbers(packed);
}

OptionalNumbers Peer::max_over_job(const OptionalNumbers& mine) const {
  const OptionalNumbers own = elementwise_max(all_gather_optional(ranks_, mine));
  return elementwise_max({own, exchange(own)});
}

}  // namespace farspan

#include "sites/star/roster.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "runtime/watchdog/timing.h"
#include "sites/link/frame.h"

namespace farspan::star {
namespace {

constexpr Millis kServeInterval{50};

// How long a run that could go on without a site waits for it: after a dropped connection, and
// before the first round.
Millis grace_within(Millis timeout) {
  return std::min(Millis(10'000), timeout / 2);
}

}  // namespace

Letter Letter::of(MessageKind kind, std::string payload) {
  return {kind,
          [bytes = std::make_shared<const std::string>(std::move(payload))] { return bytes; }};
}

Roster::Roster(LinkHub& hub, RosterSpec spec) : hub_(hub), spec_(std::move(spec)) {}

void Roster::serve() {
  hub_.wait(kServeInterval);
  // While the coordinator itself was busy, no site can be blamed for waiting.
  const Clock::duration away =
      std::max<Clock::duration>(Clock::now() - now_ - 2 * kServeInterval, {});
  now_ = Clock::now();
  hopeful_at_ += away;
  const std::vector<LinkHub::Session> arrivals = hub_.take_arrivals();
  for (auto entry = members_.begin(); entry != members_.end();) {
    Member& member = entry->second;
    member.progressed_at += away;
    const bool stays = attend(member);
    if (!stays && member.is_ready) ++version_;
    entry = stays ? std::next(entry) : members_.erase(entry);
  }
  for (const LinkHub::Session& link : arrivals) admit(link);
  check_quorum();
}

void Roster::admit(const LinkHub::Session& link) {
  const auto is_gone = [](const auto& entry) { return !entry.second.is_in_reach; };
  auto replaced = members_.find(link.site());
  if (replaced == members_.end() && std::ssize(members_) == spec_.sites)
    replaced = std::ranges::find_if(members_, is_gone);
  if (replaced != members_.end()) {
    replaced->second.link.leave();
    members_.erase(replaced);
    ++version_;
  }
  if (std::ssize(members_) == spec_.sites) {
    const std::string reason = fmt::format("the run has all of its --sites {}", spec_.sites);
    spec_.warn(fmt::format("site {} is refused: {}", link.site(), reason));
    link.refuse(reason);
    return;
  }
  const bool is_awaited = seen_.insert(link.site()).second;
  if (is_awaited) joined_at_ = now_;
  members_.emplace(
      link.site(),
      Member{.link = link, .update = {spec_.shape, spec_.most_steps}, .is_awaited = is_awaited});
  send(link.site(), spec_.terms(link.site()));
}

bool Roster::attend(Member& member) {
  const std::string& site = member.link.site();
  try {
    if (!read(member)) return false;
    write(member);
    return watch(member);
  } catch (const protocol::ProtocolError& error) {
    spec_.warn(fmt::format("site {} is refused: it {}", site, error.what()));
    member.link.refuse(fmt::format("this site {}", error.what()));
  } catch (const PeerRestarted& error) {
    spec_.log(error.what());
  } catch (const PeerLost& error) {
    spec_.warn(error.what());
  } catch (const InputError& error) {
    spec_.warn(error.what());
  }
  return false;
}

bool Roster::read(Member& member) {
  const std::string& site = member.link.site();
  while (true) {
    std::vector<MessageRule> rules = member.update.rules();
    if (is_farewell_) rules = {{MessageKind::kDone}};
    if (!member.is_ready) rules = {{MessageKind::kReady}};
    std::optional<Message> message = member.link.try_receive(rules);
    if (!message) return true;
    if (message->kind == MessageKind::kDone) {
      spec_.log(fmt::format("site {} has the model", site));
      done_.insert(site);
      member.link.leave();
      return false;
    }
    // Otherwise a site that never read would have its sums pile up here.
    if (message->kind == MessageKind::kAnnouncement &&
        std::ranges::count(member.letters, MessageKind::kVerdict, &Letter::kind) > 0)
      throw protocol::ProtocolError("began an update before it had the last verdict");
    if (member.is_ready) {
      member.update.take(*std::move(message));
      continue;
    }
    member.is_ready = true;
    if (member.is_awaited) joined_at_ = now_;
    ++version_;
    std::ranges::move(spec_.start(site), std::back_inserter(member.letters));
  }
}

void Roster::write(Member& member) {
  for (; !member.letters.empty(); member.letters.pop_front()) {
    const Letter& letter = member.letters.front();
    if (!member.next) member.next = letter.bytes();
    if (!member.link.try_send(letter.kind, *member.next)) return;
    member.next.reset();
  }
}

bool Roster::watch(Member& member) const {
  const auto [is_in_reach, progress] = member.link.status();
  member.is_in_reach = is_in_reach;
  if (is_in_reach) member.reached_at = now_;
  if (std::exchange(member.progress, progress) != progress || member.update.report)
    member.progressed_at = now_;

  const bool is_lost = now_ - member.reached_at > grace_within(spec_.timeout) &&
                       spec_.min_sites < spec_.sites && count_present() >= spec_.min_sites;
  const bool has_stalled = is_in_reach && now_ - member.progressed_at > spec_.timeout;
  if (!is_lost && !has_stalled) return true;
  spec_.warn(fmt::format(
      "site {} is left out until it joins again: it {}", member.link.site(),
      is_lost ? "is out of reach" : "made no progress within " + show_timeout(spec_.timeout)));
  member.link.leave();
  return false;
}

int Roster::count_present() const {
  const auto is_present = [&](const auto& entry) {
    return entry.second.is_ready && entry.second.is_in_reach && !done_.contains(entry.first);
  };
  return static_cast<int>(std::ranges::count_if(members_, is_present) + std::ssize(done_));
}

void Roster::check_quorum() {
  const int present = count_present();
  if (present >= spec_.min_sites) hopeful_at_ = now_;
  for (const auto& [site, member] : members_) {
    if (member.is_awaited && !member.is_ready)
      hopeful_at_ = std::max(hopeful_at_, member.progressed_at);
  }
  if (now_ - hopeful_at_ <= spec_.timeout) return;
  std::vector<std::string> names(done_.begin(), done_.end());
  for (const auto& [site, member] : members_) {
    if (member.is_ready && member.is_in_reach) names.push_back(site);
  }
  throw SitesMissing("the run needs {}, and for {} it has had {}", counted(spec_.min_sites, "site"),
                     show_timeout(spec_.timeout),
                     names.empty() ? "none" : "only " + show_list(names, "and"));
}

std::map<std::string, const UpdateReader*> Roster::updates() const {
  std::map<std::string, const UpdateReader*> updates;
  for (const auto& [site, member] : members_) {
    if (member.is_ready) updates[site] = &member.update;
  }
  return updates;
}

bool Roster::has_quorum() const {
  const auto ready = std::ssize(done_) + std::ranges::count_if(members_, [](const auto& entry) {
                       return entry.second.is_ready;
                     });
  const bool has_waited = has_begun_ || now_ - joined_at_ > grace_within(spec_.timeout);
  return ready >= (has_waited ? spec_.min_sites : spec_.sites);
}

// A failure is left for serve() to find.
void Roster::send(const std::string& site, Letter letter) {
  Member& member = members_.at(site);
  member.letters.push_back(std::move(letter));
  try {
    write(member);
  } catch (const Error&) {
    member.letters.clear();
  }
}

void Roster::send_to_all(const Letter& letter) {
  for (const auto& [site, member] : members_) {
    if (member.is_ready) send(site, letter);
  }
}

void Roster::begin_round() {
  has_begun_ = true;
  seen_.clear();
  for (auto& [site, member] : members_) member.update = {spec_.shape, spec_.most_steps};
}

void Roster::begin_farewell() {
  is_farewell_ = true;
}

bool Roster::all_are_done() const {
  return members_.empty() && has_quorum();
}

void Roster::dismiss(const std::string& reason) {
  for (auto& [site, member] : members_) {
    member.letters.clear();
    member.next.reset();
    if (!reason.empty())
      send(site, Letter::of(MessageKind::kHalt, reason.substr(0, kMostHaltBytes)));
    member.link.leave();
  }
  members_.clear();
}

}  // namespace farspan::star

#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "sites/link/hub.h"
#include "sites/star/messages.h"

namespace farspan::star {

// Fewer sites than the run needs have been there for all of --timeout.
class SitesMissing : public Error {
 public:
  using Error::Error;
};

// A message in a site's queue. Its bytes are made when it is next to go, and sites may share them.
struct Letter {
  MessageKind kind;
  std::function<std::shared_ptr<const std::string>()> bytes;

  static Letter of(MessageKind kind, std::string payload);
};

struct RosterSpec {
  int sites = 1;
  int min_sites = 1;
  std::chrono::milliseconds timeout{};
  UpdateShape shape;
  int64_t most_steps = 1;  // in a round
  // What a site is sent when it has connected, and when it is ready.
  std::function<Letter(const std::string& site)> terms;
  std::function<std::vector<Letter>(const std::string& site)> start;
  std::function<void(const std::string&)> log;
  std::function<void(const std::string&)> warn;
};

// The sites that are in a coordinator's run: it admits them, moves their messages, and lets go of
// those that have left, stalled or broken the protocol. The coordinator's state changes only
// between rounds, so a site can enter the current round whenever it is ready.
class Roster {
 public:
  // `hub` must outlive this.
  Roster(LinkHub& hub, RosterSpec spec);

  // Does what is due, after a short wait for news. Throws SitesMissing.
  void serve();

  // The updates so far of the sites that are ready, by name.
  std::map<std::string, const UpdateReader*> updates() const;
  // It changes whenever that set of sites does.
  int64_t version() const { return version_; }
  // Whether they are enough to end a round.
  bool has_quorum() const;

  void send(const std::string& site, Letter letter);
  void send_to_all(const Letter& letter);
  // Forgets the updates, and awaits the next ones.
  void begin_round();

  // From now on, a site that is ready has only to say that it has written the model.
  void begin_farewell();
  bool all_are_done() const;
  const std::set<std::string>& done() const { return done_; }

  // Ends every session. With a reason the sites stop too, and otherwise they wait for a restart.
  void dismiss(const std::string& reason = "");

 private:
  using Clock = std::chrono::steady_clock;

  struct Member {
    LinkHub::Session link;
    UpdateReader update;
    std::deque<Letter> letters;
    std::shared_ptr<const std::string> next;  // the bytes of the first letter
    bool is_awaited = false;                  // this is its first session since a round ended
    bool is_ready = false;
    bool is_in_reach = true;
    uint64_t progress = 0;
    Clock::time_point progressed_at = Clock::now();
    Clock::time_point reached_at = Clock::now();
  };

  void admit(const LinkHub::Session& link);
  // These return false if the site is no longer a member.
  bool attend(Member& member);
  bool read(Member& member);
  bool watch(Member& member) const;
  static void write(Member& member);

  int count_present() const;
  void check_quorum();

  LinkHub& hub_;
  RosterSpec spec_;
  std::map<std::string, Member> members_;
  std::set<std::string> seen_;  // since a round ended, so that no site can hold up the run for ever
  std::set<std::string> done_;
  int64_t version_ = 0;
  bool has_begun_ = false;  // a round has ended since the coordinator started
  bool is_farewell_ = false;
  Clock::time_point now_ = Clock::now();
  Clock::time_point hopeful_at_ = now_;  // when there were enough sites, or one was on its way
  Clock::time_point joined_at_ = now_;   // when an awaited site last connected or became ready
};

}  // namespace farspan::star

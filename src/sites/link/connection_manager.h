#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "net/connections.h"
#include "sites/link/session.h"
#include "sites/link/site_link.h"

namespace farspan::protocol {

using Clock = std::chrono::steady_clock;

// Collects lines for the log. Anyone who can reach the port can cause a failed connection, so only
// a few of those are logged per minute, and the rest are counted.
class ConnectionLog {
 public:
  static constexpr int kMaxFailuresPerMinute = 20;

  void add(std::string line) { lines_.push_back(std::move(line)); }

  void add_failure(std::string line) {
    if (++failures_ <= kMaxFailuresPerMinute) add(std::move(line));
  }

  std::vector<std::string> take(Clock::time_point now) {
    if (now >= minute_end_) {
      if (failures_ > kMaxFailuresPerMinute) {
        add(std::to_string(failures_ - kMaxFailuresPerMinute) +
            " more connections were dropped in the last minute");
      }
      failures_ = 0;
      minute_end_ = now + std::chrono::minutes(1);
    }
    return std::exchange(lines_, {});
  }

 private:
  std::vector<std::string> lines_;
  int64_t failures_ = 0;
  Clock::time_point minute_end_;
};

// How many connections may be open at a server without having sent a valid greeting.
constexpr size_t kMaxPendingConnections = 64;

// Keeps a session connected: it dials, exchanges greetings, sends heartbeats, enforces --timeout.
//
// A connection has one greeting each way, which decides whether it carries the session or only
// heartbeats. A site that starts a new session therefore disconnects, and the client dials again.
class ConnectionManager {
 public:
  // The references must outlive it. `peer` names the other site in messages.
  ConnectionManager(const SiteLink::Settings& settings, std::string peer, Connections& connections,
                    ConnectionLog& log);

  const std::shared_ptr<Session>& session() const { return session_; }
  // Replaces the session, which must be over. It touches no socket, so any thread may call it.
  void start_session();

  // Handles the events of one poll, then sends what is due. Call it on the thread that polls.
  void update(const std::vector<Connections::Event>& events);
  // On that thread, as it ends.
  void shut_down(const std::exception_ptr& failure);

  bool has_connection(Connections::Id id) const { return established_.contains(id); }
  // A connection whose peer has missed two heartbeats is as good as none, though it is kept longer.
  bool is_in_reach() const {
    return active_.joined && now_ - last_heard_ < 2 * settings_.heartbeat;
  }
  // Grows whenever message bytes move, or the peer reports work of its own.
  uint64_t peer_progress() const { return peer_progress_; }

 private:
  using Id = Connections::Id;
  using Event = Connections::Event;

  // The one connection to the peer site. A server may also have pending ones, from anyone.
  struct PeerConnection {
    Id id = 0;
    std::shared_ptr<Session> session;  // as of this site's greeting; null without a connection
    bool greeted = false;              // the peer's greeting has arrived
    bool joined = false;               // it carries the session
  };

  // A connection that has finished its TLS handshake.
  struct Established {
    std::string fingerprint;  // of the peer's certificate
    FrameReader reader;
  };

  bool dials() const { return role_.dials; }
  bool connected() const { return active_.session != nullptr; }
  bool is_active(Id id) const { return connected() && active_.id == id; }
  bool needs_connection() const { return !session_->over() || session_->peer_left(); }

  void on_event(const Event& event);
  void on_data(const Event& event);
  void on_client_greeting(const Event& event, const GreetingFrame& greeting);
  void on_server_greeting(const Event& event, const GreetingFrame& greeting);
  void join(const Event& event, const GreetingFrame& greeting);
  void on_frame(const Frame& frame);
  void on_disconnect(const Event& event, const std::string& reason);

  void send_greeting(Id id, bool with_session);
  void send(Id id, const Frame& frame);
  void flush();
  void disconnect();
  void dial();
  void check_timeout();
  void check_delivery();
  void log_traffic();
  const char* rival() const;
  void on_progress();
  void tick();

  const SiteLink::Settings& settings_;
  Connections& connections_;
  ConnectionLog& log_;
  const RoleFacts role_;
  const std::string peer_name_;
  const uint64_t process_;
  const Clock::duration heartbeat_interval_;

  std::shared_ptr<Session> session_;
  std::map<Id, Established> established_;
  PeerConnection active_;
  std::optional<Id> closed_;   // the one before, whose last events may have been polled already
  uint64_t peer_process_ = 0;  // the process at the other end of the last connection
  uint64_t dial_ = 0;          // the client's count of its dials
  std::string last_error_;     // why the last connection failed

  Clock::time_point now_;
  Clock::time_point waiting_since_;
  Clock::time_point last_heard_;      // on the connection to the peer
  Clock::time_point reserved_until_;  // until then, a server accepts only its last client
  Clock::time_point next_heartbeat_;
  Clock::time_point next_dial_;
  Clock::duration backoff_{};  // between dials

  uint64_t arrived_ = 0;  // how many of this site's bytes the peer has acknowledged
  Clock::time_point undelivered_since_;
  int failed_connections_ = 0;  // since undelivered_since_

  uint64_t bytes_moved_ = 0;
  uint64_t peer_ticks_ = 0;
  uint64_t peer_progress_ = 0;
  uint64_t added_ticks_ = 0;

  std::string fingerprint_;  // the last one in the log
  // The session whose traffic is yet to be logged in full.
  std::shared_ptr<Session> counted_;
  Clock::time_point next_count_;
};

}  // namespace farspan::protocol

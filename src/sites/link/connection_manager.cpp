#include "sites/link/connection_manager.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <random>
#include <utility>

#include "base/text.h"
#include "runtime/watchdog/timing.h"

namespace farspan::protocol {
namespace {

using Kind = Connections::Event::Kind;

// At most this much is queued on the connection, which bounds how long one stream delays another.
constexpr size_t kBatchBytes = 3 * kMaxDataBytes;
constexpr Clock::duration kMinBackoff = std::chrono::milliseconds(10);
// So that the log of a site that is killed still shows nearly all that it sent.
constexpr Clock::duration kTrafficInterval = std::chrono::minutes(10);

uint64_t random_id() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

std::string show_version_mismatch(uint32_t theirs) {
  return fmt::format(
      "it uses protocol version {}, and this site version {}; install the same release of "
      "Farspan on both",
      theirs, kVersion);
}

}  // namespace

ConnectionManager::ConnectionManager(const SiteLink::Settings& settings, std::string peer,
                                     Connections& connections, ConnectionLog& log)
    : settings_(settings),
      connections_(connections),
      log_(log),
      role_(facts_of(settings.site)),
      peer_name_(std::move(peer)),
      process_(random_id()),
      heartbeat_interval_(std::max<Clock::duration>(
          std::min(settings.heartbeat, settings.timeout / 4), kMinBackoff)),
      session_(std::make_shared<Session>(0, peer_name_)) {
  session_->fail_with(Error("the link has not connected to {} yet", peer_name_));
}

void ConnectionManager::start_session() {
  session_ = std::make_shared<Session>(random_id(), peer_name_);
  waiting_since_ = Clock::now();
  bytes_moved_ = 0;
  backoff_ = {};
  last_error_ = dials() ? "it has not answered" : fmt::format("no {} has connected", role_.peer);
}

void ConnectionManager::update(const std::vector<Event>& events) {
  now_ = Clock::now();
  if (connected() && active_.session != session_) disconnect();
  for (const Event& event : events) on_event(event);
  check_timeout();
  check_delivery();
  if (active_.greeted) flush();
  if (dials() && !needs_connection()) disconnect();
  if (dials() && needs_connection() && !connected() && now_ >= next_dial_) dial();
  if (std::exchange(bytes_moved_, session_->bytes_moved()) != session_->bytes_moved())
    on_progress();
  if (counted_ && (counted_->over() || now_ >= next_count_)) log_traffic();
}

void ConnectionManager::shut_down(const std::exception_ptr& failure) {
  session_->fail(failure);
  log_traffic();
}

void ConnectionManager::on_event(const Event& event) {
  if (event.id == closed_ || (dials() && !is_active(event.id))) return;
  if (event.kind == Kind::kEstablished) {
    established_[event.id].fingerprint = event.peer.fingerprint;
    if (dials()) send_greeting(event.id, true);
  } else if (event.kind == Kind::kData) {
    on_data(event);
  } else {
    if (dials() && event.kind == Kind::kRejected) {
      session_->fail_with(InputError(
          "cannot use {} {} with --key {}: {}; give the sites the files of one `farspan keygen`, "
          "or "
          "certificates that they trust and that name {}'s host",
          role_.flag, settings_.address.text(), settings_.key.string(), event.text, peer_name_));
    } else if (dials() && event.kind == Kind::kForbidden) {
      session_->fail_with(
          InputError("cannot reach {} {}: {}", role_.flag, settings_.address.text(), event.text));
    }
    on_disconnect(event, event.text);
  }
}

void ConnectionManager::on_data(const Event& event) {
  if (!established_.contains(event.id)) return;
  established_.at(event.id).reader.feed(event.text);
  if (is_active(event.id)) last_heard_ = now_;
  try {
    while (established_.contains(event.id)) {
      const std::optional<Frame> frame = established_.at(event.id).reader.next();
      if (!frame) return;
      const auto* greeting = std::get_if<GreetingFrame>(&*frame);
      if (is_active(event.id) && active_.greeted) {
        on_frame(*frame);
      } else if (greeting != nullptr && is_active(event.id)) {
        on_server_greeting(event, *greeting);
      } else if (greeting != nullptr) {
        on_client_greeting(event, *greeting);
      } else if (dials() && std::holds_alternative<BusyFrame>(*frame)) {
        on_disconnect(event, fmt::format("it is busy with another {}", rival()));
      } else {
        throw ProtocolError("did not begin with a greeting");
      }
    }
  } catch (const ProtocolError& error) {
    // An error on a pending connection must not harm the session.
    if (is_active(event.id)) session_->fail(error);
    on_disconnect(event, fmt::format("it {}", error.what()));
  }
}

void ConnectionManager::on_client_greeting(const Event& event, const GreetingFrame& greeting) {
  const bool known = greeting.process == peer_process_;
  if (greeting.version != kVersion) {
    send_greeting(event.id, false);
    on_disconnect(event, show_version_mismatch(greeting.version));
  } else if (!known && (connected() || now_ < reserved_until_)) {
    send(event.id, BusyFrame{});
    on_disconnect(event, fmt::format("the {} is busy with another {}", role_.name, rival()));
  } else if (known && greeting.dial <= dial_) {
    on_disconnect(event, peer_name_ + " has made a newer connection");
  } else {
    disconnect();
    dial_ = greeting.dial;
    active_ = {event.id, session_};
    join(event, greeting);
    send_greeting(event.id, active_.joined);
  }
}

void ConnectionManager::on_server_greeting(const Event& event, const GreetingFrame& greeting) {
  if (greeting.version == kVersion) {
    join(event, greeting);
    return;
  }
  const std::string reason = show_version_mismatch(greeting.version);
  session_->fail_with(
      InputError("cannot use {} {}: {}", role_.flag, settings_.address.text(), reason));
  on_disconnect(event, reason);
}

void ConnectionManager::join(const Event& event, const GreetingFrame& greeting) {
  const bool resumed = session_->paired();
  active_.joined = session_->join(greeting, !dials());
  active_.greeted = true;
  connections_.admit(active_.id);
  peer_process_ = greeting.process;
  next_heartbeat_ = last_heard_ = now_;
  backoff_ = {};
  if (!active_.joined) return;
  log_.add(fmt::format("{} {} at {}", resumed ? "reconnected to" : "connected to", peer_name_,
                       event.address));
  const std::string& fingerprint = established_.at(event.id).fingerprint;
  if (std::exchange(fingerprint_, fingerprint) != fingerprint)
    log_.add(
        fmt::format("{} has the certificate with SHA-256 fingerprint {}", peer_name_, fingerprint));
  if (resumed) return;
  log_traffic();
  counted_ = session_;
  next_count_ = now_ + kTrafficInterval;
}

void ConnectionManager::on_frame(const Frame& frame) {
  if (const auto* heartbeat = std::get_if<HeartbeatFrame>(&frame)) {
    if (active_.joined) session_->receive(heartbeat->positions);
    // A coordinator goes on without a site, whose watchdog must then find out if it has stalled.
    if (settings_.site == SiteRole::kMember && session_->over()) return;
    if (std::exchange(peer_ticks_, heartbeat->ticks) == heartbeat->ticks) return;
    waiting_since_ = now_;
    on_progress();
    return;
  }
  std::visit(
      [&](const auto& body) {
        if constexpr (requires { session_->receive(body); }) {
          if (active_.joined) return session_->receive(body);
        }
        throw ProtocolError("sent a frame of type {} out of turn", frame.index() + 1);
      },
      frame);
}

void ConnectionManager::on_disconnect(const Event& event, const std::string& reason) {
  if (!is_active(event.id)) {
    last_error_ = fmt::format("dropped a connection from {}: {}", event.address, reason);
    log_.add_failure(last_error_);
    established_.erase(event.id);
    connections_.close(event.id);
    return;
  }
  if (!session_->over() && active_.joined) {
    log_.add(fmt::format("lost the connection to {} at {}: {}", peer_name_, event.address, reason));
  } else if (!session_->over() && !active_.greeted && reason != last_error_) {
    log_.add_failure(fmt::format("waiting for {} at {}: {}", peer_name_, event.address, reason));
  }
  last_error_ = reason;
  disconnect();
}

void ConnectionManager::send_greeting(Id id, bool with_session) {
  GreetingFrame greeting{.process = process_, .dial = dials() ? dial_ : 0};
  if (with_session) session_->fill_greeting(greeting);
  send(id, greeting);
}

void ConnectionManager::send(Id id, const Frame& frame) {
  std::string bytes;
  append_frame(bytes, frame);
  connections_.send(id, bytes);
}

void ConnectionManager::flush() {
  Session& session = *active_.session;
  const bool idle = connections_.flushed(active_.id);
  std::string bytes;
  if (idle && (now_ >= next_heartbeat_ || session.needs_window_update())) {
    // The link's own ticks are left out, or two stalled sites would keep each other alive.
    const uint64_t ticks = settings_.activity->ticks() - added_ticks_;
    if (active_.joined) {
      session.write_heartbeat(bytes, ticks);
    } else {
      append_frame(bytes, HeartbeatFrame{ticks, {}});
    }
    next_heartbeat_ = now_ + heartbeat_interval_;
  }
  if (active_.joined) session.write_frames(bytes, idle ? kBatchBytes : 0);
  if (!bytes.empty()) connections_.send(active_.id, bytes);
}

void ConnectionManager::disconnect() {
  if (!connected()) return;
  if (active_.joined && active_.session->over()) flush();
  if (active_.joined) waiting_since_ = now_;
  if (active_.joined) ++failed_connections_;
  connections_.close(active_.id);
  closed_ = active_.id;
  established_.erase(active_.id);
  active_ = {};
  reserved_until_ = now_ + heartbeat_interval_;
  next_dial_ = now_ + backoff_;
}

void ConnectionManager::dial() {
  ++dial_;
  active_ = {connections_.dial(settings_.proxy ? settings_.proxy->address : settings_.address),
             session_};
  backoff_ = std::clamp(2 * backoff_, kMinBackoff, std::max(heartbeat_interval_ / 2, kMinBackoff));
}

void ConnectionManager::check_timeout() {
  if (session_->over() || is_in_reach()) return;
  if (settings_.gives_up && settings_.gives_up()) {
    session_->fail_with(LinkDown("{} is out of reach", peer_name_));
    return;
  }
  if (now_ - (active_.joined ? last_heard_ : waiting_since_) < settings_.timeout) {
    tick();  // holds off the watchdog, whose time-out could not name the cause
    return;
  }
  const std::string limit = show_timeout(settings_.timeout);
  if (active_.greeted && !active_.joined) {
    session_->fail_with(LinkDown(
        "{} is connected, but made no progress towards a new session within {}; look at its "
        "log, or raise --timeout",
        peer_name_, limit));
  } else {
    session_->fail_with(
        LinkDown("no connection with {} at {} {} within {} ({}); check that it runs and that no "
                 "firewall blocks the port, or raise --timeout",
                 peer_name_, role_.flag, settings_.address.text(), limit,
                 active_.joined ? "it has fallen silent" : last_error_));
  }
}

// A path with a wrong MTU can pass greetings and drop every large frame. Each new connection would
// then restart the time-out, so delivery has a time-out of its own.
void ConnectionManager::check_delivery() {
  uint64_t arrived = 0;
  bool undelivered = false;
  for (size_t stream = 0; stream < kStreams; ++stream) {
    arrived += session_->outbox(stream).arrived();
    undelivered = undelivered || !session_->outbox(stream).all_arrived();
  }
  if (std::exchange(arrived_, arrived) != arrived || !undelivered || session_->over()) {
    undelivered_since_ = now_;
    failed_connections_ = 0;
  } else if (failed_connections_ > 1 && now_ - undelivered_since_ >= settings_.timeout) {
    session_->fail_with(
        LinkDown("{} connections with {} carried no data within {} ({}); check the path's MTU, and "
                 "any firewall or VPN on it",
                 failed_connections_, peer_name_, show_timeout(settings_.timeout), last_error_));
  }
}

void ConnectionManager::log_traffic() {
  if (!counted_) return;
  std::vector<std::string> kinds;
  for (const auto& [kind, traffic] : counted_->sent())
    kinds.push_back(fmt::format("{} {} in {}", kind_name(kind), counted(traffic.bytes, "byte"),
                                counted(traffic.messages, "message")));
  log_.add(fmt::format("sent to {} since the session began: {}", peer_name_,
                       kinds.empty() ? "nothing" : fmt::to_string(fmt::join(kinds, ", "))));
  next_count_ = now_ + kTrafficInterval;
  if (counted_->over()) counted_.reset();
}

// What a server may be busy with.
const char* ConnectionManager::rival() const {
  const bool is_pair = settings_.site == SiteRole::kEdge || settings_.site == SiteRole::kCloud;
  return is_pair ? "edge" : "process that has this site's key";
}

void ConnectionManager::on_progress() {
  ++peer_progress_;
  tick();
}

void ConnectionManager::tick() {
  ++added_ticks_;
  settings_.activity->tick();
}

}  // namespace farspan::protocol

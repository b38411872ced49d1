#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sites/link/frame.h"
#include "sites/link/message.h"
#include "sites/link/stream.h"

namespace farspan::protocol {

// One site's half of a session: reliable streams each way, which outlive any one connection. It
// uses no socket, clock or lock.
//
// Note [One pairing]: an id pairs once, and only with an id that has no partner. So a site that
// starts a new session because the last one ended cannot end another, and the two sites converge.
class Session {
 public:
  // `peer` names the other site in errors.
  Session(uint64_t id, std::string peer, size_t window = kWindow);

  bool over() const { return state_ == State::kOver; }
  bool paired() const { return peer_id_ != 0; }  // stays true when it is over
  // The exception for callers to throw. It is null while the session is pairing or open.
  const std::exception_ptr& failure() const { return failure_; }
  // Whether the peer ended it cleanly, so what has arrived can still be read.
  bool complete() const { return complete_; }
  // Whether it is over because the peer left or restarted. The peer may then want a new one.
  bool peer_left() const { return peer_left_; }
  // Grows whenever message bytes leave, arrive or are acknowledged.
  uint64_t bytes_moved() const { return bytes_moved_; }

  // What this site has sent, for its log.
  struct Traffic {
    int64_t messages = 0;
    int64_t bytes = 0;
  };
  const std::map<MessageKind, Traffic>& sent() const { return sent_; }
  void count_sent(MessageKind kind, size_t bytes) {
    ++sent_[kind].messages;
    sent_[kind].bytes += static_cast<int64_t>(bytes);
  }

  Outbox& outbox(size_t stream) { return outboxes_.at(stream); }
  Inbox& inbox(size_t stream) { return inboxes_.at(stream); }

  // Fills in the ids and positions, unless it is over.
  void fill_greeting(GreetingFrame& greeting);
  // Whether a connection that began with `greeting` carries this session. If not, the peer has
  // restarted, and a session that was open is over. Throws ProtocolError.
  bool join(const GreetingFrame& greeting, bool from_client);

  // These take the frames of a connection that has joined, and throw ProtocolError.
  void receive(const Positions& positions);
  void receive(const DataFrame& data);
  void receive(const EndFrame& end);
  void receive(const BackgroundDataFrame& data);
  void receive(const BackgroundPositionFrame& frame);

  // From now on this site reports its position in the background stream, so the peer may send.
  void open_background() { background_open_ = background_report_due_ = true; }

  bool needs_window_update() const;
  // Appends a heartbeat with this site's positions.
  void write_heartbeat(std::string& out, uint64_t ticks);
  // Appends data frames until `out` has `budget` bytes, then the end frame if due. The streams take
  // turns, and the background stream sends only when the others have nothing.
  void write_frames(std::string& out, size_t budget);

  // Sends `end` after all queued data. The session is over when the peer has answered.
  void leave(EndFrame end);
  // Ends the session at once. Only the first failure is kept.
  void fail(std::exception_ptr failure);
  void fail_with(const auto& error) { fail(std::make_exception_ptr(error)); }
  // Also tells the peer which rule it broke.
  void fail(const ProtocolError& error);

 private:
  enum class State { kPairing, kOpen, kLeaving, kOver };

  Positions report_positions();
  void write_background_frames(std::string& out, size_t budget);

  uint64_t id_;
  uint64_t peer_id_ = 0;
  std::string peer_name_;
  State state_ = State::kPairing;
  std::exception_ptr failure_;
  bool complete_ = false;
  bool peer_left_ = false;
  std::vector<Outbox> outboxes_;  // by stream, the background one last
  std::vector<Inbox> inboxes_;
  bool background_open_ = false;
  bool background_report_due_ = false;
  // Greetings have no room for the background stream, so on each connection it waits for a frame
  // with the peer's position.
  bool background_resumed_ = false;
  size_t next_stream_ = 0;
  uint64_t bytes_moved_ = 0;
  std::map<MessageKind, Traffic> sent_;
  std::optional<EndFrame> end_;
  bool end_sent_ = false;  // on this connection
};

}  // namespace farspan::protocol

#include "sites/link/session.h"

#include <algorithm>
#include <span>
#include <utility>

#include "sites/link/site_link.h"

namespace farspan::protocol {

Session::Session(uint64_t id, std::string peer, size_t window)
    : id_(id),
      peer_name_(std::move(peer)),
      outboxes_(kStreams + 1, Outbox(window)),
      inboxes_(kStreams + 1, Inbox(window)) {}

void Session::fill_greeting(GreetingFrame& greeting) {
  if (over()) return;
  greeting.own = id_;
  greeting.peer = peer_id_;
  greeting.positions = report_positions();
}

bool Session::join(const GreetingFrame& greeting, bool from_client) {
  if (over()) return false;
  // A client that missed the server's greeting does not know its id yet, and sends 0 again.
  const bool for_us = greeting.peer == id_ || (from_client && greeting.peer == 0);
  if (!for_us || greeting.own == 0 || (paired() && greeting.own != peer_id_)) {
    if (paired()) {
      peer_left_ = state_ == State::kOpen;
      fail_with(PeerRestarted("{} has restarted", peer_name_));
    }
    return false;
  }
  receive(greeting.positions);
  for (size_t stream = 0; stream < kStreams; ++stream) outboxes_[stream].rewind();
  background_resumed_ = false;
  end_sent_ = false;
  peer_id_ = greeting.own;
  if (state_ == State::kPairing) state_ = State::kOpen;
  return true;
}

void Session::receive(const Positions& positions) {
  if (over()) return;
  for (size_t i = 0; i < kStreams; ++i) bytes_moved_ += outboxes_[i].acknowledge(positions[i]);
}

void Session::receive(const DataFrame& data) {
  if (over()) return;
  inbox(data.stream).receive(data.bytes);
  bytes_moved_ += data.bytes.size();
}

void Session::receive(const EndFrame& end) {
  if (over()) return;
  complete_ = state_ == State::kOpen && end.cause != EndFrame::Cause::kFailed;
  peer_left_ = state_ == State::kOpen && end.cause == EndFrame::Cause::kLeft;
  if (!end_) end_ = EndFrame{};
  switch (end.cause) {
    case EndFrame::Cause::kLeft:
      fail_with(PeerRestarted("{} has left", peer_name_));
      break;
    case EndFrame::Cause::kRefused:
      fail_with(InputError("{} refused: {}", peer_name_, end.reason));
      break;
    case EndFrame::Cause::kFailed:
      fail_with(PeerLost("{} ended the link, saying that this site {}", peer_name_, end.reason));
      break;
  }
}

void Session::receive(const BackgroundDataFrame& data) {
  receive(DataFrame{kBackgroundStream, data.bytes});
}

void Session::receive(const BackgroundPositionFrame& frame) {
  if (over()) return;
  bytes_moved_ += outbox(kBackgroundStream).acknowledge(frame.position);
  if (!std::exchange(background_resumed_, true)) outbox(kBackgroundStream).rewind();
}

bool Session::needs_window_update() const {
  return !over() &&
         (background_report_due_ || std::ranges::any_of(inboxes_, &Inbox::needs_window_update));
}

Positions Session::report_positions() {
  Positions positions;
  for (size_t stream = 0; stream < kStreams; ++stream)
    positions[stream] = inboxes_[stream].report_position();
  return positions;
}

void Session::write_heartbeat(std::string& out, uint64_t ticks) {
  append_frame(out, HeartbeatFrame{ticks, report_positions()});
  background_report_due_ = false;
  const Position position = inbox(kBackgroundStream).report_position();
  if (background_open_) append_frame(out, BackgroundPositionFrame{position});
}

void Session::write_frames(std::string& out, size_t budget) {
  const auto done = [&] {
    return over() || std::ranges::all_of(std::span(outboxes_).first(kStreams), &Outbox::all_sent);
  };
  for (; !done() && out.size() < budget; next_stream_ = (next_stream_ + 1) % kStreams) {
    if (outboxes_[next_stream_].all_sent()) continue;
    const DataFrame data{static_cast<uint8_t>(next_stream_), outboxes_[next_stream_].send()};
    append_frame(out, data);
    bytes_moved_ += data.bytes.size();
  }
  if (!end_) {
    write_background_frames(out, budget);
  } else if (done() && !std::exchange(end_sent_, true)) {
    append_frame(out, *end_);
  }
}

void Session::write_background_frames(std::string& out, size_t budget) {
  Outbox& background = outbox(kBackgroundStream);
  while (!over() && background_resumed_ && !background.all_sent() && out.size() < budget) {
    const BackgroundDataFrame data{background.send()};
    append_frame(out, data);
    bytes_moved_ += data.bytes.size();
  }
}

void Session::leave(EndFrame end) {
  if (failure_) return;
  failure_ = std::make_exception_ptr(Error("this site has ended its session with {}", peer_name_));
  end_ = std::move(end);
  state_ = paired() ? State::kLeaving : State::kOver;
}

void Session::fail(std::exception_ptr failure) {
  if (!failure_) failure_ = std::move(failure);
  state_ = State::kOver;
}

void Session::fail(const ProtocolError& error) {
  if (!over()) end_ = EndFrame{EndFrame::Cause::kFailed, error.what()};
  // The message boundaries can no longer be trusted, so even data that has arrived is unreadable.
  if (std::exchange(complete_, false)) failure_ = nullptr;
  peer_left_ = false;
  fail_with(PeerLost(
      "{} broke the protocol: it {}; check that both sites run the same release of Farspan",
      peer_name_, error.what()));
}

}  // namespace farspan::protocol

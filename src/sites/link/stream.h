#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

#include "sites/link/frame.h"

// The two ends of a byte stream with flow control. Offsets count from the start of the session.

namespace farspan::protocol {

// Holds the bytes from begin() to end() in fixed blocks, so small appends waste no memory.
class ByteQueue {
 public:
  uint64_t begin() const { return begin_; }
  uint64_t end() const { return end_; }
  void append(std::string_view bytes);
  // Returns 1 to `max_size` bytes, starting at `offset`, which must be in the queue.
  std::string_view view(uint64_t offset, size_t max_size) const;
  void drop_before(uint64_t offset);

 private:
  std::deque<std::string> blocks_;
  uint64_t begin_ = 0;
  uint64_t end_ = 0;
};

// Accepts no more than the receiver has room for, and keeps each byte until it is acknowledged.
class Outbox {
 public:
  explicit Outbox(size_t window) : window_(window) {}

  size_t room() const { return window_ - (queue_.end() - acknowledged_.consumed); }
  // Returns how many of `bytes` fitted.
  size_t write(std::string_view bytes);

  uint64_t arrived() const { return acknowledged_.received; }
  bool all_arrived() const { return arrived() == queue_.end(); }
  bool all_sent() const { return sent_ == queue_.end(); }
  // Returns the next frame's bytes, which are valid until the next call. Requires !all_sent().
  std::string_view send();

  // Returns how many more bytes have arrived. Throws ProtocolError.
  uint64_t acknowledge(const Position& position);
  // What is not acknowledged will be sent again.
  void rewind() { sent_ = acknowledged_.received; }

 private:
  size_t window_;
  ByteQueue queue_;
  uint64_t sent_ = 0;
  Position acknowledged_;
};

class Inbox {
 public:
  explicit Inbox(size_t window) : window_(window) {}

  // Throws ProtocolError.
  void receive(std::string_view bytes);
  size_t size() const { return queue_.end() - queue_.begin(); }
  // The next `count` bytes, which must have arrived. They stay in the stream.
  std::string peek(size_t count) const;
  // Moves up to `max_size` bytes to the end of `out`.
  void read(std::string& out, size_t max_size);

  // Whether the sender should be told of new room before the next heartbeat is due.
  bool needs_window_update() const { return queue_.begin() - reported_ > window_ / 32; }
  Position report_position();

 private:
  size_t window_;
  ByteQueue queue_;
  uint64_t reported_ = 0;
};

}  // namespace farspan::protocol

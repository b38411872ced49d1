#include "sites/link/stream.h"

#include <algorithm>

namespace farspan::protocol {
namespace {

constexpr size_t kBlock = 4 * kMaxDataBytes;

}  // namespace

void ByteQueue::append(std::string_view bytes) {
  while (!bytes.empty()) {
    if (end_ % kBlock == 0) blocks_.emplace_back().reserve(kBlock);
    const std::string_view part = bytes.substr(0, kBlock - end_ % kBlock);
    blocks_.back() += part;
    end_ += part.size();
    bytes.remove_prefix(part.size());
  }
}

std::string_view ByteQueue::view(uint64_t offset, size_t max_size) const {
  return std::string_view(blocks_[offset / kBlock - begin_ / kBlock])
      .substr(offset % kBlock, max_size);
}

void ByteQueue::drop_before(uint64_t offset) {
  for (uint64_t block = begin_ / kBlock; block < offset / kBlock; ++block) blocks_.pop_front();
  begin_ = offset;
}

size_t Outbox::write(std::string_view bytes) {
  bytes = bytes.substr(0, room());
  queue_.append(bytes);
  return bytes.size();
}

std::string_view Outbox::send() {
  const std::string_view bytes = queue_.view(sent_, kMaxDataBytes);
  sent_ += bytes.size();
  return bytes;
}

uint64_t Outbox::acknowledge(const Position& position) {
  if (position.received < acknowledged_.received || position.received > sent_) {
    throw ProtocolError("claimed to have received {} bytes of a stream, not {} to {}",
                        position.received, acknowledged_.received, sent_);
  }
  if (position.consumed < acknowledged_.consumed || position.consumed > position.received) {
    throw ProtocolError("claimed to have consumed {} bytes of a stream, not {} to {}",
                        position.consumed, acknowledged_.consumed, position.received);
  }
  queue_.drop_before(position.received);
  return position.received - std::exchange(acknowledged_, position).received;
}

void Inbox::receive(std::string_view bytes) {
  if (size() + bytes.size() > window_) {
    throw ProtocolError("sent more than a stream's window of {} bytes", window_);
  }
  queue_.append(bytes);
}

std::string Inbox::peek(size_t count) const {
  std::string bytes;
  while (bytes.size() < count)
    bytes += queue_.view(queue_.begin() + bytes.size(), count - bytes.size());
  return bytes;
}

void Inbox::read(std::string& out, size_t max_size) {
  for (size_t left = std::min(max_size, size()); left > 0;) {
    const std::string_view part = queue_.view(queue_.begin(), left);
    out += part;
    left -= part.size();
    queue_.drop_before(queue_.begin() + part.size());
  }
}

Position Inbox::report_position() {
  reported_ = queue_.begin();
  return {queue_.end(), queue_.begin()};
}

}  // namespace farspan::protocol

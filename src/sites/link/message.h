#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace farspan {

// Everything that can cross between sites. docs/protocol.md defines each kind.
enum class MessageKind : uint8_t {
  kHandshake = 1,
  kStepPlan = 2,
  kStatistics = 3,
  kWeights = 4,
  kActivation = 5,
  kGradient = 6,
  kTrace = 7,
  kCheckpoint = 8,
  // From a site to its coordinator.
  kReady = 9,
  kAnnouncement = 10,
  kUpdate = 11,
  kReport = 12,
  kDone = 13,
  // From a coordinator to its sites.
  kStart = 14,
  kSum = 15,
  kVerdict = 16,
  kCall = 17,
  kHalt = 18,
};

struct Message {
  MessageKind kind;
  std::string payload;
};

// A message that may come next.
struct MessageRule {
  MessageKind kind;
  int64_t min_size = 0;
  int64_t max_size = min_size;
};

namespace protocol {

class Session;

constexpr size_t kMessageHeaderSize = 9;  // the kind, then the length in eight bytes

struct MessageHeader {
  MessageKind kind;
  size_t size;
};

std::string_view kind_name(MessageKind kind);
size_t stream_of(MessageKind kind);

std::string encode_header(MessageHeader header);
// Throws ProtocolError unless one of the rules allows it.
MessageHeader decode_header(std::string_view bytes, std::span<const MessageRule> rules);

// These two move a whole message or nothing, so it must fit in a stream's window. Both throw the
// session's failure, and all of `rules` must be for one stream.
bool try_write_message(Session& session, MessageKind kind, std::string_view payload);
std::optional<Message> try_read_message(Session& session, std::span<const MessageRule> rules);

}  // namespace protocol
}  // namespace farspan

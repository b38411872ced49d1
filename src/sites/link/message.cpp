#include "sites/link/message.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/text.h"
#include "sites/link/session.h"

namespace farspan::protocol {
namespace {

constexpr std::array kKindNames = {
    "handshake", "step plan",  "statistics", "weights",      "activation", "gradient",
    "trace",     "checkpoint", "ready",      "announcement", "update",     "report",
    "done",      "start",      "sum",        "verdict",      "call",       "halt"};

// An end frame carries these names to the peer, so three keep their spelling of the first release.
std::string show_kind(uint64_t kind) {
  constexpr std::array kFirstNames = {"terms", "agenda", "numbers"};
  const char* name = kind - 1 < kKindNames.size() ? kKindNames[kind - 1] : "unknown";
  return fmt::format("{} ({})", kind, kind - 1 < kFirstNames.size() ? kFirstNames[kind - 1] : name);
}

}  // namespace

std::string_view kind_name(MessageKind kind) {
  return kKindNames.at(static_cast<size_t>(kind) - 1);
}

size_t stream_of(MessageKind kind) {
  if (kind == MessageKind::kCheckpoint) return kBackgroundStream;
  if (kind == MessageKind::kActivation) return 1;
  return kind == MessageKind::kGradient ? 2 : 0;
}

std::string encode_header(MessageHeader header) {
  std::string bytes;
  append_number(bytes, static_cast<uint8_t>(header.kind), 1);
  append_number(bytes, header.size, 8);
  return bytes;
}

MessageHeader decode_header(std::string_view bytes, std::span<const MessageRule> rules) {
  const uint64_t kind = take_number(bytes, 1);
  const uint64_t size = take_number(bytes, 8);
  const auto rule = std::ranges::find(rules, static_cast<MessageKind>(kind), &MessageRule::kind);
  if (rule == rules.end()) {
    std::vector<std::string> due;
    for (const MessageRule& other : rules)
      due.push_back(show_kind(static_cast<uint8_t>(other.kind)));
    throw ProtocolError("sent a message of kind {} where {} was due", show_kind(kind),
                        due.empty() ? "none" : "kind " + show_list(due, "or"));
  }
  if (std::cmp_less(size, rule->min_size) || std::cmp_greater(size, rule->max_size)) {
    throw ProtocolError("sent a message of kind {} with {} bytes, not {} to {}", show_kind(kind),
                        size, rule->min_size, rule->max_size);
  }
  return {rule->kind, size};
}

bool try_write_message(Session& session, MessageKind kind, std::string_view payload) {
  if (session.failure()) std::rethrow_exception(session.failure());
  Outbox& outbox = session.outbox(stream_of(kind));
  if (outbox.room() < kMessageHeaderSize + payload.size()) return false;
  outbox.write(encode_header({kind, payload.size()}));
  outbox.write(payload);
  session.count_sent(kind, payload.size());
  return true;
}

std::optional<Message> try_read_message(Session& session, std::span<const MessageRule> rules) {
  Inbox& inbox = session.inbox(rules.empty() ? 0 : stream_of(rules.front().kind));
  if (inbox.size() >= kMessageHeaderSize && (!session.failure() || session.complete())) {
    try {
      const MessageHeader header = decode_header(inbox.peek(kMessageHeaderSize), rules);
      if (inbox.size() >= kMessageHeaderSize + header.size) {
        Message message{header.kind};
        inbox.read(message.payload, kMessageHeaderSize);
        message.payload.clear();
        message.payload.reserve(header.size);
        inbox.read(message.payload, header.size);
        return message;
      }
    } catch (const ProtocolError& error) {
      session.fail(error);
    }
  }
  if (session.failure()) std::rethrow_exception(session.failure());
  return std::nullopt;
}

}  // namespace farspan::protocol

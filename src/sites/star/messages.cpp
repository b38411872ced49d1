#include "sites/star/messages.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "base/text.h"
#include "sites/link/frame.h"

namespace farspan::star {
namespace {

using protocol::append_number;
using protocol::ProtocolError;
using protocol::take_number;

// Counts stay exact as doubles, and their sums cannot overflow.
constexpr uint64_t kMostCount = uint64_t{1} << 50;
constexpr uint64_t kMostPerRound = uint64_t{1} << 32;
constexpr int64_t kAnnouncementBytes = 16;
constexpr int64_t kReportBytes = 16;   // and the bits
constexpr int64_t kVerdictBytes = 18;  // likewise
constexpr int64_t kIndexBytes = 4;

int64_t take_count(std::string_view& in, size_t size, const char* what, uint64_t least,
                   uint64_t most) {
  const uint64_t count = take_number(in, size);
  if (count < least || count > most)
    throw ProtocolError("sent {} as {}, not {} to {}", count, what, least, most);
  return static_cast<int64_t>(count);
}

int64_t bytes_of_bits(size_t count) {
  return static_cast<int64_t>((count + 7) / 8);
}

void append_bits(std::string& out, const std::vector<bool>& bits) {
  std::vector<uint8_t> bytes(bytes_of_bits(bits.size()));
  for (size_t i = 0; i < bits.size(); ++i) bytes[i / 8] |= (bits[i] ? 1U : 0U) << (i % 8);
  out.append(bytes.begin(), bytes.end());
}

std::vector<bool> read_bits(std::string_view bytes, size_t count) {
  std::vector<bool> bits(count);
  for (size_t i = 0; i < count; ++i)
    bits[i] = (static_cast<uint8_t>(bytes[i / 8]) >> (i % 8) & 1) != 0;
  return bits;
}

}  // namespace

std::string encode(const StartMessage& start) {
  std::string bytes;
  for (const int64_t count : {start.step, start.updates, start.samples})
    append_number(bytes, count, 8);
  append_number(bytes, start.roles, 1);
  return bytes;
}

std::string encode(const Announcement& announcement) {
  std::string bytes;
  append_number(bytes, announcement.tokens, 8);
  append_number(bytes, announcement.steps, 8);
  return bytes;
}

std::string encode(const Report& report) {
  std::string bytes;
  append_number(bytes, std::bit_cast<uint64_t>(report.loss), 8);
  append_number(bytes, report.samples, 8);
  append_bits(bytes, report.used);
  return bytes;
}

std::string encode(const Verdict& verdict) {
  std::string bytes;
  append_number(bytes, verdict.step, 8);
  append_number(bytes, std::bit_cast<uint64_t>(verdict.norm), 8);
  append_number(bytes, verdict.is_applied ? 1 : 0, 1);
  append_number(bytes, verdict.is_refused ? 1 : 0, 1);
  append_bits(bytes, verdict.used);
  return bytes;
}

std::string encode_sum(size_t fragment, std::string_view values) {
  std::string bytes;
  append_number(bytes, fragment, kIndexBytes);
  return bytes += values;
}

StartMessage decode_start(std::string_view bytes) {
  return {take_count(bytes, 8, "the step", 0, kMostCount),
          take_count(bytes, 8, "the count of updates", 0, kMostCount),
          take_count(bytes, 8, "the count of samples", 0, kMostCount),
          static_cast<uint8_t>(take_count(bytes, 1, "the parts of its state", 0, 3))};
}

Verdict decode_verdict(std::string_view bytes, size_t tensors) {
  Verdict verdict{take_count(bytes, 8, "the step", 1, kMostCount),
                  std::bit_cast<double>(take_number(bytes, 8)),
                  take_count(bytes, 1, "a flag", 0, 1) == 1,
                  take_count(bytes, 1, "a flag", 0, 1) == 1, read_bits(bytes, tensors)};
  if (verdict.norm < 0 || (verdict.is_applied && !std::isfinite(verdict.norm)))
    throw ProtocolError("sent {} as the norm of its sum", verdict.norm);
  return verdict;
}

std::vector<MessageRule> UpdateReader::rules() const {
  if (!announcement) return {{MessageKind::kAnnouncement, kAnnouncementBytes}};
  if (fragments.size() < shape_->fragment_bytes.size())
    return {{MessageKind::kUpdate, shape_->fragment_bytes[fragments.size()]}};
  if (!report) return {{MessageKind::kReport, kReportBytes + bytes_of_bits(shape_->tensors)}};
  return {};
}

void UpdateReader::take(Message message) {
  std::string_view bytes = message.payload;
  if (message.kind == MessageKind::kAnnouncement) {
    announcement = {take_count(bytes, 8, "the count of tokens", 0, kMostCount),
                    take_count(bytes, 8, "the count of steps", 1, most_steps_)};
  } else if (message.kind == MessageKind::kUpdate) {
    fragments.push_back(std::move(message.payload));
  } else {
    report = {std::bit_cast<double>(take_number(bytes, 8)),
              take_count(bytes, 8, "the count of samples", 1, kMostPerRound),
              read_bits(bytes, shape_->tensors)};
  }
}

std::vector<MessageRule> AnswerReader::rules() const {
  if (verdict || halt) return {};
  return {{MessageKind::kSum, kIndexBytes, kIndexBytes + std::ranges::max(shape_->fragment_bytes)},
          {MessageKind::kVerdict, kVerdictBytes + bytes_of_bits(shape_->tensors)},
          {MessageKind::kCall},
          {MessageKind::kHalt, 0, kMostHaltBytes}};
}

void AnswerReader::take(Message message) {
  const std::vector<int64_t>& sizes = shape_->fragment_bytes;
  std::string_view bytes = message.payload;
  if (message.kind == MessageKind::kCall) {
    is_called = true;
  } else if (message.kind == MessageKind::kHalt) {
    halt = printable(bytes);
  } else if (message.kind == MessageKind::kVerdict) {
    if (decode_verdict(bytes, shape_->tensors).is_applied && sums.size() < sizes.size())
      throw ProtocolError("sent a verdict after {} of {} sums", sums.size(), sizes.size());
    verdict = std::move(message.payload);
  } else {
    const uint64_t index = take_number(bytes, kIndexBytes);
    if (index == 0) sums.clear();
    if (index != sums.size() || index >= sizes.size() || std::ssize(bytes) != sizes[index])
      throw ProtocolError("sent a sum of {} bytes for fragment {} out of turn", bytes.size(),
                          index);
    sums.emplace_back(bytes);
  }
}

}  // namespace farspan::star

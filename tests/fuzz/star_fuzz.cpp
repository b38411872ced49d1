#include <algorithm>
#include <functional>

#include "fuzz.h"
#include "sites/link/session.h"
#include "sites/star/messages.h"
#include "sites/star/terms.h"

namespace farspan::star {
namespace {

constexpr int64_t kMostSteps = 5;

// Gives a reader the messages of a stream of these bytes, as a site or a coordinator reads them.
template <typename Reader>
void read_stream(std::string_view bytes, const Reader& fresh,
                 const std::function<bool(const Reader&)>& is_complete) {
  protocol::Session session(1, "the peer");
  session.join({.own = 2}, true);
  session.inbox(0).receive(bytes);
  Reader reader = fresh;
  try {
    while (std::optional<Message> message = protocol::try_read_message(session, reader.rules())) {
      reader.take(*std::move(message));
      if (is_complete(reader)) reader = fresh;
    }
  } catch (const Error&) {
    return;
  }
}

void require_sizes(const std::vector<std::string>& fragments, const UpdateShape& shape) {
  require(std::ranges::equal(fragments, shape.fragment_bytes, {},
                             [](const std::string& bytes) { return std::ssize(bytes); }));
}

void read_rounds(std::string_view input) {
  const UpdateShape shape{{4, 2}, 9};
  read_stream<UpdateReader>(input, {shape, kMostSteps}, [&](const UpdateReader& update) {
    if (!update.report) return false;
    require_sizes(update.fragments, shape);
    const Announcement announcement = update.announcement.value_or(Announcement{-1});
    require(announcement.tokens >= 0 && announcement.steps >= 1 &&
            announcement.steps <= kMostSteps);
    require(update.report->samples > 0 && update.report->used.size() == shape.tensors);
    return true;
  });
  read_stream<AnswerReader>(input, AnswerReader(shape), [&](const AnswerReader& answer) {
    require(answer.halt.value_or("").find('\x1b') == std::string::npos);
    if (!answer.verdict) return false;
    if (decode_verdict(*answer.verdict, shape.tensors).is_applied)
      require_sizes(answer.sums, shape);
    return true;
  });
}

void read_start(std::string_view input) {
  try {
    if (std::ssize(input) == StartMessage::kBytes) {
      require(encode(decode_start(input)) == input);
    } else {
      const std::string text = encode_terms(decode_terms(input));
      require(encode_terms(decode_terms(text)) == text);
    }
  } catch (const Error&) {
    return;
  }
}

}  // namespace
}  // namespace farspan::star

// Whatever is accepted has the agreed sizes, and counts that are safe to compute with.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  farspan::star::read_rounds(input);
  farspan::star::read_start(input);
  return 0;
}

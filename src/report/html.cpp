#include "report/html.h"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cstdint>

namespace farspan {
namespace {

// The bytes of the first character, or 0 if it is malformed or a control character.
size_t printable_length(std::string_view text) {
  constexpr std::array<char32_t, 5> kLeastCode = {0, 0, 0xa0, 0x800, 0x10000};
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return lead >= ' ' && lead != 0x7f ? 1 : 0;
  const size_t length = std::countl_one(lead);
  if (length < 2 || length > 4 || length > text.size()) return 0;
  char32_t code = lead & (0x7fU >> length);
  for (const char letter : text.substr(1, length - 1)) {
    const auto follower = static_cast<uint8_t>(letter);
    if (follower >> 6 != 2) return 0;
    code = code << 6 | (follower & 0x3fU);
  }
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code < kLeastCode[length] || code > 0x10ffff || surrogate ? 0 : length;
}

}  // namespace

std::string escape_html(std::string_view text) {
  constexpr std::string_view kMarkup = "<>&\"'";
  std::string html;
  while (!text.empty()) {
    const size_t length = printable_length(text);
    if (length == 0) {
      html += "\xef\xbf\xbd";
    } else if (kMarkup.find(text[0]) != std::string_view::npos) {
      html += fmt::format("&#{};", int{text[0]});
    } else {
      html += text.substr(0, length);
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return html;
}

}  // namespace farspan

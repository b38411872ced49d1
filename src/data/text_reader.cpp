#include "data/text_reader.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "base/error.h"

namespace farspan {
namespace {

using Encoding = TextReader::Encoding;

constexpr size_t kReadBytes = 1 << 18;
constexpr size_t kHeadBytes = 1 << 12;
constexpr char32_t kByteOrderMark = 0xfeff;

// UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
constexpr std::array<Encoding, 5> kEncodings = {
    {{4, false}, {4, true}, {2, false}, {2, true}, {1, false}}};

struct Signature {
  std::string_view start;
  std::string_view fault;
};
constexpr auto kSignatures = std::to_array<Signature>({
    {"\x1f\x8b", "compressed with gzip twice; unpack it first"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"},
    {"\xfd\x37zXZ", "compressed with xz; unpack it first"},
    {"BZh91AY", "compressed with bzip2; unpack it first"},
    {"PK\x03\x04", "a zip archive or an office document; unpack it, or save it as text or CSV"},
    {"PAR1\x15", "a Parquet file inside gzip; unpack it first"},
    {"MMIDIDX", "a Megatron index; put its .bin file beside it, under the same name"},
    {"ARROW1", "an Arrow file; convert it to Parquet or JSONL"},
    {"\xff\xff\xff\xff", "an Arrow stream or other binary data; convert it to Parquet or JSONL"},
    {"%PDF-", "a PDF document; save it as plain text"},
    {"version https://git-lfs", "a Git LFS pointer, not the data; run `git lfs pull`"},
});

struct Character {
  char32_t code = 0;
  int bytes = 0;  // 0: malformed, or cut off
};

char32_t code_unit(std::string_view bytes, Encoding encoding) {
  char32_t unit = 0;
  for (int i = 0; i < encoding.width; ++i) {
    unit =
        unit << 8 | static_cast<uint8_t>(bytes[encoding.big_endian ? i : encoding.width - 1 - i]);
  }
  return unit;
}

Character decode_utf8(std::string_view bytes) {
  constexpr std::array<char32_t, 5> kLeastCode = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {lead, 1};
  const int length = std::countl_one(lead);
  if (length < 2 || length > 4 || length > std::ssize(bytes)) return {};
  char32_t code = lead & (0x7fU >> length);
  for (int i = 1; i < length; ++i) {
    const auto follower = static_cast<uint8_t>(bytes[i]);
    if (follower >> 6 != 2) return {};
    code = code << 6 | (follower & 0x3fU);
  }
  return {code, code < kLeastCode[length] ? 0 : length};
}

Character decode_wide(std::string_view bytes, Encoding encoding) {
  const char32_t first = code_unit(bytes, encoding);
  if (encoding.width == 2 && first >> 10 == 0xd800 >> 10 && bytes.size() >= 4) {
    const char32_t second = code_unit(bytes.substr(2), encoding);
    if (second >> 10 == 0xdc00 >> 10) {
      return {0x10000 + ((first & 0x3ff) << 10 | (second & 0x3ff)), 4};
    }
  }
  return {first, encoding.width};
}

Character decode(std::string_view bytes, Encoding encoding) {
  if (std::ssize(bytes) < encoding.width) return {};
  const Character found = encoding.width == 1 ? decode_utf8(bytes) : decode_wide(bytes, encoding);
  const bool surrogate = found.code >= 0xd800 && found.code < 0xe000;
  return surrogate || found.code > 0x10ffff ? Character{} : found;
}

void append_utf8(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int followers = 1 + static_cast<int>(code >= 0x800) + static_cast<int>(code >= 0x10000);
  text += static_cast<char>(0xff80 >> followers | code >> 6 * followers);
  for (int i = followers - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3f));
}

bool is_control(char32_t code) {
  return code < ' ' && (code < '\t' || code > '\r');
}

int64_t count_ascii(std::string_view head, Encoding encoding) {
  int64_t count = 0;
  for (; std::ssize(head) >= encoding.width; head.remove_prefix(encoding.width)) {
    const char32_t unit = code_unit(head, encoding);
    if (unit < 0x80 && !is_control(unit)) ++count;
  }
  return count;
}

// With no mark, wide text shows by the zero bytes of its ASCII characters. A few stray zeros in
// UTF-8 must not pass for that, so they have to be many, and nearly all on one side.
std::optional<Encoding> guess_wide(std::string_view head) {
  for (const Encoding encoding : kEncodings) {
    const int64_t ascii = count_ascii(head, encoding);
    const int64_t swapped = count_ascii(head, {encoding.width, !encoding.big_endian});
    if (ascii > 4 * swapped + 2 && 10 * ascii * encoding.width >= std::ssize(head)) return encoding;
  }
  return std::nullopt;
}

}  // namespace

void refuse_line(const fs::path& file, int64_t line, const std::string& fault) {
  throw InputError("{}, line {}: {}", file.string(), line, fault);
}

TextReader::TextReader(const fs::path& path) : stream_(path) {
  stream_.append_to(bytes_, kHeadBytes);
  const std::string head = bytes_;
  for (const Signature& signature : kSignatures) {
    if (head.starts_with(signature.start)) {
      throw InputError("{} is {}", path.string(), signature.fault);
    }
  }
  for (const Encoding encoding : kEncodings) {
    const Character first = decode(head, encoding);
    if (first.bytes > 0 && first.code == kByteOrderMark) {
      encoding_ = encoding;
      bytes_.erase(0, first.bytes);
      return;
    }
  }
  if (const std::optional<Encoding> wide = guess_wide(head)) {
    encoding_ = *wide;
    guessed_ = true;
  }
}

std::string_view TextReader::next() {
  text_.clear();
  while (text_.empty() && !at_end_) read_block();
  return text_;
}

void TextReader::read_block() {
  const size_t held = bytes_.size();
  stream_.append_to(bytes_, kReadBytes);
  at_end_ = bytes_.size() < held + kReadBytes;
  // A character that the block may have cut off waits for the next.
  const size_t kept = at_end_ ? 0 : 3;
  std::string_view rest = bytes_;
  while (rest.size() > kept) {
    const auto [code, bytes] = decode(rest, encoding_);
    // Arrays of small integers look like wide text, but for their control characters.
    if (bytes == 0 || code == 0 || (guessed_ && is_control(code))) refuse_bytes();
    rest.remove_prefix(bytes);
    if (code == '\r' || (code == '\n' && !after_return_)) {
      text_ += '\n';
      ++line_;
    } else if (code != '\n') {
      append_utf8(text_, code);
    }
    after_return_ = code == '\r';
  }
  bytes_.erase(0, bytes_.size() - rest.size());
}

void TextReader::refuse_bytes() const {
  if (guessed_ || (encoding_.width == 1 && bytes_.find('\0') != std::string::npos)) {
    refuse_line(stream_.path(), line_,
                stream_.is_packed()
                    ? "the file holds binary data, such as a tar archive; unpack it first"
                    : "the file holds binary data; give text or rows in UTF-8, or tokens with "
                      "llm.c's header or Megatron's .idx file");
  }
  refuse_line(
      stream_.path(), line_,
      fmt::format("the text is not valid UTF-{}; convert the file to UTF-8", 8 * encoding_.width));
}

}  // namespace farspan

#include "data/byte_stream.h"

#include <zlib.h>

#include <algorithm>
#include <new>

#include "base/error.h"

namespace farspan {
namespace {

constexpr size_t kPackedBlockBytes = 1 << 16;
constexpr int kGzipWindow = 16 + MAX_WBITS;

std::shared_ptr<z_stream> make_inflater() {
  auto stream = std::make_unique<z_stream>();
  if (inflateInit2(stream.get(), kGzipWindow) != Z_OK) throw std::bad_alloc();
  return {stream.release(), [](z_stream* used) {
            inflateEnd(used);
            delete used;
          }};
}

}  // namespace

ByteStream::ByteStream(const fs::path& path) : file_(File::open(path)), size_(file_.size()) {
  std::string start(std::min<int64_t>(size_, 2), '\0');
  file_.read_at(0, start.data(), start.size());
  if (start == "\x1f\x8b") inflater_ = make_inflater();
}

void ByteStream::append_to(std::string& bytes, size_t count) {
  const size_t kept = bytes.size();
  bytes.resize(kept + count);
  char* data = bytes.data() + kept;
  bytes.resize(kept + (is_packed() ? read_packed(data, count) : read_stored(data, count)));
}

size_t ByteStream::read_stored(char* data, size_t count) {
  count = std::min<size_t>(count, size_ - offset_);
  file_.read_at(offset_, data, count);
  offset_ += count;
  return count;
}

size_t ByteStream::read_packed(char* data, size_t count) {
  z_stream& stream = *inflater_;
  stream.next_out = reinterpret_cast<Bytef*>(data);
  stream.avail_out = count;
  while (stream.avail_out > 0) {
    if (stream.avail_in == 0) {
      packed_.resize(kPackedBlockBytes);
      stream.next_in = reinterpret_cast<Bytef*>(packed_.data());
      stream.avail_in = read_stored(packed_.data(), packed_.size());
      if (stream.avail_in == 0 && !in_member_) break;
    }
    // Joined files are members in a row, and zeros may pad the last to a whole block.
    if (!in_member_ && *stream.next_in == 0) {
      ++stream.next_in;
      --stream.avail_in;
      continue;
    }
    const int status = inflate(&stream, Z_NO_FLUSH);
    in_member_ = status != Z_STREAM_END;
    if (status == Z_STREAM_END) {
      inflateReset(&stream);
    } else if (status == Z_BUF_ERROR) {
      throw InputError("{} is cut short: its gzip data does not end; copy or download it again",
                       path().string());
    } else if (status != Z_OK) {
      throw InputError("{} has damaged gzip data near byte {} ({}); copy or download it again",
                       path().string(), offset_ - stream.avail_in,
                       stream.msg != nullptr ? stream.msg : zError(status));
    }
  }
  return count - stream.avail_out;
}

}  // namespace farspan

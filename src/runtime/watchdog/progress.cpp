#include "runtime/watchdog/progress.h"

// The C library's tcp_info lacks the byte counters.
#include <linux/tcp.h>
#include <netinet/in.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

namespace farspan {
namespace {

// Keep-alives and polls, such as NCCL's and the store's, stay far below this, and any link that can
// train is far above it. A transfer that is too small to reach it soon ends, and so ticks.
constexpr uint64_t kLeastBytesPerSecond = 1000;

}  // namespace

std::map<int, uint64_t> count_tcp_bytes(const Endpoint& except, const Activity& activity) {
  std::map<int, uint64_t> bytes;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    int fd = -1;
    std::from_chars(name.data(), name.data() + name.size(), fd);
    tcp_info info{};
    socklen_t size = sizeof info;
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) continue;
    if (!activity.watches(fd) || local_end(fd) == except || remote_end(fd) == except) continue;
    bytes[fd] = info.tcpi_bytes_received + info.tcpi_bytes_acked;
  }
  return bytes;
}

ProgressTracker::ProgressTracker(const Activity& activity, Millis timeout)
    : activity_(activity), scan_interval_(3 * heartbeat_interval(timeout)) {}

Heartbeat ProgressTracker::read(Millis now) {
  const uint64_t ticks = activity_.ticks();
  // A scan costs system calls for each open file, so it is skipped while the rank ticks.
  if (ticks == ticks_ && now >= scanned_ + scan_interval_ && scan(now)) ++transfers_;
  ticks_ = ticks;
  return {ticks + transfers_, activity_.waiting(), activity_.operation()};
}

bool ProgressTracker::scan(Millis now) {
  const uint64_t least = kLeastBytesPerSecond * (now - std::exchange(scanned_, now)).count() / 1000;
  std::map<int, uint64_t> before = std::exchange(bytes_, count_tcp_bytes(ignored_, activity_));
  return std::ranges::any_of(
      bytes_, [&](const auto& socket) { return socket.second > before[socket.first] + least; });
}

}  // namespace farspan

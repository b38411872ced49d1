#pragma once

#include <cstdint>
#include <map>

#include "net/endpoint.h"
#include "runtime/watchdog/activity.h"
#include "runtime/watchdog/control_message.h"
#include "runtime/watchdog/timing.h"

namespace farspan {

// The bytes received and acknowledged on each of this process's TCP sockets, except for those
// that have `except` at either end or that `activity` does not watch.
std::map<int, uint64_t> count_tcp_bytes(const Endpoint& except, const Activity& activity);

// Builds a rank's heartbeats. A socket that carries a transfer counts as progress, so a slow link
// is not mistaken for a stall. One that only chatters does not, so a stall is not hidden.
class ProgressTracker {
 public:
  ProgressTracker(const Activity& activity, Millis timeout);

  // Leaves out the watchdog's own connections, which all end at `leader`.
  void ignore(const Endpoint& leader) { ignored_ = leader; }

  Heartbeat read(Millis now);

 private:
  // Whether any socket has carried a transfer since the last scan.
  bool scan(Millis now);

  const Activity& activity_;
  Millis scan_interval_;
  Endpoint ignored_;
  Millis scanned_{0};
  uint64_t ticks_ = 0;
  std::map<int, uint64_t> bytes_;
  uint64_t transfers_ = 0;  // the number of scans that found one
};

}  // namespace farspan

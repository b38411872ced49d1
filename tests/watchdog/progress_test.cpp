#include "runtime/watchdog/progress.h"

#include <gtest/gtest.h>
#include <netinet/in.h>
#include <unistd.h>

#include "net/listener.h"

namespace farspan {
namespace {

TEST(Progress, LeavesOutUnwatchedSockets) {
  const int listener = listen_on({"127.0.0.1", 0});
  const uint16_t port = local_end(listener).value_or(Endpoint{}).port;
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  const int caller = socket(AF_INET, SOCK_STREAM, 0);
  ASSERT_EQ(connect(caller, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  const int callee = accept(listener, nullptr, nullptr);
  char byte = 0;
  Activity activity;
  std::map<int, uint64_t> before;
  {
    const Activity::Unwatched first(activity, caller);
    const Activity::Unwatched second(activity, callee);
    before = count_tcp_bytes({}, activity);
    ASSERT_EQ(write(caller, &byte, 1), 1);
    ASSERT_EQ(read(callee, &byte, 1), 1);
    EXPECT_EQ(count_tcp_bytes({}, activity), before);
  }
  EXPECT_EQ(before.count(callee), 0);
  EXPECT_GT(count_tcp_bytes({}, activity).at(callee), 0);
  for (const int fd : {listener, caller, callee}) close(fd);
}

}  // namespace
}  // namespace farspan

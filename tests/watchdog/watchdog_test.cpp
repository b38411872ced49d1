#include "runtime/watchdog/watchdog.h"

#include <gmock/gmock.h>

#include <array>
#include <future>

#include "base/error.h"
#include "net/listener.h"
#include "net/support.h"
#include "runtime/watchdog/control_message.h"

namespace farspan {
namespace {

using namespace std::chrono_literals;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::StartsWith;

// Ranks in one process. Rank r is on the host "h<r>".
struct ThreadJob {
  struct Rank {
    std::promise<AbortDecision> promise;
    std::shared_future<AbortDecision> decision = promise.get_future();
    std::shared_ptr<Activity> activity = std::make_shared<Activity>();
    std::unique_ptr<Watchdog> watchdog;
  };

  ThreadJob(int size, std::chrono::milliseconds timeout) : ranks(size) {
    for (int r = 0; r < size; ++r) {
      hosts.push_back("h" + std::to_string(r));
      const auto keep = [this, r](const AbortDecision& given) {
        ranks[r].promise.set_value(given);
      };
      ranks[r].watchdog = std::make_unique<Watchdog>(
          Watchdog::Options{r, size, "127.0.0.1", timeout, 0, keep}, ranks[r].activity);
    }
  }

  Watchdog& watchdog(int rank) const { return *ranks[rank].watchdog; }
  void start(int rank) const {
    watchdog(rank).start("127.0.0.1", watchdog(0).port(), watchdog(0).token(), hosts);
  }
  void start_all() const {
    for (int rank = 0; rank < std::ssize(ranks); ++rank) start(rank);
  }
  bool aborted(int rank, std::chrono::milliseconds within = 0ms) const {
    return ranks[rank].decision.wait_for(within) == std::future_status::ready;
  }
  AbortDecision decision(int rank) const {
    return aborted(rank, kHang) ? ranks[rank].decision.get() : AbortDecision{"no decision", -1};
  }

  std::vector<std::string> hosts;
  std::vector<Rank> ranks;
};

TEST(Watchdog, FailsBeforeStartAndAlone) {
  const ThreadJob early(2, 1h);
  early.watchdog(1).fail("bad flag", 2, false);
  ASSERT_TRUE(early.aborted(1));
  EXPECT_THAT(early.decision(1), FieldsAre("bad flag", 2, true));
  early.watchdog(1).fail("a second decision would break the promise", 1, false);

  const ThreadJob alone(1, 1h);
  alone.start_all();
  alone.watchdog(0).fail("broken", 1, true);
  EXPECT_THAT(alone.decision(0), FieldsAre("broken", 1, true));
}

TEST(Watchdog, EndsAWaitBeforeStart) {
  const ThreadJob job(2, 200ms);
  const Activity::Waiting waiting(*job.ranks[1].activity);
  EXPECT_THAT(job.decision(1).message, StartsWith("rank 1 waited for the other ranks"));
  EXPECT_FALSE(job.aborted(0));
}

TEST(Watchdog, BlamesNoOtherRankInAJobOfOne) {
  const ThreadJob job(1, 200ms);
  const Activity::Waiting waiting(*job.ranks[0].activity);
  EXPECT_THAT(job.decision(0).message, StartsWith("nothing advanced"));
}

TEST(Watchdog, ReportsACommonErrorOnceEvenIfItIsNotUtf8) {
  const ThreadJob job(2, 1h);
  job.start_all();
  const std::string message = "bad\n\xff" + std::string(2 * kMaxLineBytes, '\1');
  const std::jthread other([&] { job.watchdog(1).fail(message, 2, false); });
  job.watchdog(0).fail(message, 2, false);
  EXPECT_THAT(job.decision(0).message, StartsWith("bad\n\uFFFD"));
  EXPECT_THAT(job.decision(1), FieldsAre(job.decision(0).message, 2, true));
}

TEST(Watchdog, TellsARankThatStartsAfterTheDecision) {
  const ThreadJob job(2, 1h);
  job.start(0);
  const std::jthread first([&] { job.watchdog(0).fail("early", 2, false); });
  std::this_thread::sleep_for(400ms);
  job.start(1);
  EXPECT_THAT(job.decision(1), FieldsAre("rank 0 (h0): early", 2, true));
}

TEST(Watchdog, AFinishedRankMayLeaveButNoOther) {
  ThreadJob job(3, 1h);
  job.start_all();
  job.watchdog(1).finish();
  job.ranks[1].watchdog.reset();
  job.ranks[2].watchdog.reset();
  job.watchdog(0).finish();
  ASSERT_TRUE(job.aborted(0));
  EXPECT_THAT(job.decision(0).message, StartsWith("lost rank 2 (h2)"));
  EXPECT_FALSE(job.aborted(1));
  EXPECT_FALSE(job.aborted(2));
}

TEST(Watchdog, FailsAfterTheOthersHaveFinished) {
  ThreadJob job(2, 1h);
  job.start_all();
  job.watchdog(1).finish();
  job.ranks[1].watchdog.reset();
  job.watchdog(0).fail("cannot export", 1, false);
  EXPECT_THAT(job.decision(0), FieldsAre("rank 0 (h0): cannot export", 1, true));
}

TEST(Watchdog, ASlowTransferIsNotAStall) {
  const int listener = listen_on({"127.0.0.1", 0});
  const int sender = dial_loopback(local_end(listener).value_or(Endpoint{}).port);
  const ThreadJob job(2, 600ms);
  job.start_all();
  const Activity::Waiting waiting(*job.ranks[0].activity);
  const std::string piece(1000, 'x');  // 160 kbit/s
  for (int i = 0; i < 20; ++i) {
    ASSERT_EQ(write(sender, piece.data(), piece.size()), piece.size());
    ASSERT_FALSE(job.aborted(0, 50ms));
  }
  EXPECT_THAT(job.decision(0).message, StartsWith("rank 1 (h1) made no progress"));
  EXPECT_EQ(job.decision(1).message, job.decision(0).message);
  close(sender);
  close(listener);
}

TEST(Watchdog, AChatteringSocketDoesNotHideAStall) {
  const int listener = listen_on({"127.0.0.1", 0});
  const int sender = dial_loopback(local_end(listener).value_or(Endpoint{}).port);
  const ThreadJob job(2, 600ms);
  job.start_all();
  const Activity::Waiting waiting(*job.ranks[0].activity);
  const std::string keep_alive(20, 'x');
  int sent = 0;
  for (; sent < 200 && !job.aborted(0, 50ms); ++sent)
    ASSERT_EQ(write(sender, keep_alive.data(), keep_alive.size()), keep_alive.size());
  EXPECT_LT(sent, 200);
  EXPECT_THAT(job.decision(0).message, StartsWith("rank 1 (h1) made no progress"));
  close(sender);
  close(listener);
}

TEST(Watchdog, DropsConnectionsWithoutAValidHello) {
  const ThreadJob job(2, 1h);
  job.start(0);
  const uint64_t token = job.watchdog(0).token();
  const auto line = [](const ControlMessage& message) { return encode_message(message) + "\n"; };
  const std::string forged = line(ErrorReport{"a lie"});
  for (const std::string& bytes :
       {std::string("GET / HTTP/1.1\r\n"), std::string("[\"hello\",1e300,1]\n"), forged,
        std::string(kMaxLineBytes + 1, '['), line(Hello{token + 1, 1}) + forged,
        line(Hello{token, 0}) + forged, line(Hello{token, 2}) + forged}) {
    const int fd = dial_loopback(job.watchdog(0).port());
    send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    char answer = 0;
    EXPECT_TRUE(eventually([&] { return recv(fd, &answer, 1, MSG_DONTWAIT) == 0; }));
    EXPECT_EQ(answer, 0);
    close(fd);
  }
  std::array<int, 50> idle{};
  for (int& fd : idle) fd = dial_loopback(job.watchdog(0).port());
  job.start(1);
  job.watchdog(1).finish();
  job.watchdog(0).finish();
  EXPECT_FALSE(job.aborted(0));
  for (const int fd : idle) close(fd);
}

TEST(Watchdog, StopsSendingToARankThatDoesNotAnswer) {
  const ThreadJob job(2, 400ms);
  job.start(0);
  const int fd = dial_loopback(job.watchdog(0).port());
  const std::string hello =
      encode_message(Hello{job.watchdog(0).token(), 1}) + "\n" + encode_message(Heartbeat{}) + "\n";
  ASSERT_GT(write(fd, hello.data(), hello.size()), 0);
  EXPECT_THAT(job.decision(0).message, HasSubstr("stopped answering"));
  std::string unread(kMaxLineBytes, '\0');
  ASSERT_GT(read(fd, unread.data(), unread.size()), 0);
  EXPECT_EQ(std::ranges::count(unread, '\n'), 3);  // two heartbeats and the decision
  close(fd);
}

TEST(Watchdog, RefusesToListenOnAHostName) {
  EXPECT_THAT([] { Watchdog({0, 2, "north", 1h}, std::make_shared<Activity>()); },
              testing::ThrowsMessage<Error>(HasSubstr("'north'")));
}

}  // namespace
}  // namespace farspan

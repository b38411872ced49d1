#include <gmock/gmock.h>

#include "watchdog/process_job.h"

namespace farspan {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::StartsWith;

void finish_and_exit(int /*rank*/, Watchdog& watchdog, Activity& /*activity*/) {
  watchdog.finish();
  _exit(0);
}

TEST(Processes, AKilledRankIsNamedOnceOnEachHost) {
  ProcessJob job({"north", "north", "south", "south"}, 1h);
  job.signal(2, SIGKILL);
  const AbortDecision first = job.outcome(0);
  EXPECT_THAT(first, FieldsAre(AllOf(StartsWith("lost rank 2 (south)"),
                                     HasSubstr("rank 2: work 2; rank 3: work 3")),
                               1, true));
  EXPECT_THAT(job.outcome(1), FieldsAre(first.message, 1, false));
  EXPECT_THAT(job.outcome(3), FieldsAre(first.message, 1, true));
}

TEST(Processes, AKilledRankZeroIsTheCauseOfABrokenTransfer) {
  ProcessJob job({"north", "north", "north"}, 1h, [](int rank, Watchdog& watchdog, Activity&) {
    if (rank == 2) watchdog.fail("connection reset", 1, true);
  });
  job.release();
  job.signal(0, SIGKILL);
  EXPECT_THAT(job.outcome(1), FieldsAre(StartsWith("lost rank 0 (north)"), 1, true));
  EXPECT_THAT(job.outcome(2), FieldsAre(StartsWith("lost rank 0 (north)"), 1, false));
}

TEST(Processes, AStoppedRankIsNamedAndLearnsItAfterRankZeroHasLeft) {
  ProcessJob job({"north", "south", "south"}, 600ms);
  job.signal(1, SIGSTOP);
  const AbortDecision first = job.outcome(0);
  EXPECT_THAT(first.message, StartsWith("rank 1 (south) stopped answering, and --timeout 0.6 s"));
  EXPECT_THAT(job.outcome(2), FieldsAre(first.message, 1, true));
  job.signal(1, SIGCONT);
  EXPECT_THAT(job.outcome(1), FieldsAre(first.message, 1, false));
}

TEST(Processes, AStoppedRankZeroIsNamedAndSeesNoDeathOnWaking) {
  ProcessJob job({"north", "south"}, 600ms);
  std::this_thread::sleep_for(300ms);  // several heartbeats
  job.signal(0, SIGSTOP);
  const AbortDecision second = job.outcome(1);
  EXPECT_THAT(second, FieldsAre(AllOf(StartsWith("rank 0 (north) stopped answering"),
                                      HasSubstr("rank 0: work 0; rank 1: work 1")),
                                1, true));
  job.signal(0, SIGCONT);
  EXPECT_EQ(job.outcome(0).message, second.message);
}

TEST(Processes, ASuspendedJobGoesOn) {
  ProcessJob job({"north", "north"}, 600ms, finish_and_exit);
  for (const int rank : {0, 1}) job.signal(rank, SIGSTOP);
  std::this_thread::sleep_for(900ms);
  for (const int rank : {0, 1}) job.signal(rank, SIGCONT);
  std::this_thread::sleep_for(100ms);
  job.release();
  for (const int rank : {0, 1}) EXPECT_THAT(job.outcome(rank), FieldsAre("", 0, false));
}

TEST(Processes, RankZerosErrorReachesAllBeforeItExits) {
  ProcessJob job({"north", "north", "south"}, 1h, [](int rank, Watchdog& watchdog, Activity&) {
    if (rank == 0) watchdog.fail("the disk is full", 2, false);
  });
  job.release();
  for (const int rank : {0, 1, 2}) {
    EXPECT_THAT(job.outcome(rank), FieldsAre("rank 0 (north): the disk is full", 2, rank != 1));
  }
}

TEST(Processes, AnErrorOutlivesAStoppedRankZero) {
  ProcessJob job({"north", "south"}, 1h, [](int rank, Watchdog& watchdog, Activity&) {
    if (rank == 1) watchdog.fail("bad row", 2, false);
  });
  job.signal(0, SIGSTOP);
  job.release();
  EXPECT_THAT(job.outcome(1), FieldsAre("rank 1 (south): bad row", 2, true));
  job.signal(0, SIGCONT);
  EXPECT_THAT(job.outcome(0), FieldsAre("rank 1 (south): bad row", 2, true));
}

TEST(Processes, TheEndOfTheLauncherEndsARank) {
  std::array<int, 2> channel{};
  ASSERT_EQ(pipe(channel.data()), 0);
  const pid_t launcher = fork();
  if (launcher == 0) {
    const pid_t self = getpid();
    if (fork() != 0) _exit(0);
    const auto report = [&](const AbortDecision& decision) {
      _exit(write(channel[1], decision.message.data(), decision.message.size()) > 0 ? 0 : 1);
    };
    const Watchdog watchdog({1, 2, "127.0.0.1", 1h, self, report}, std::make_shared<Activity>());
    std::this_thread::sleep_for(kHang);
    _exit(1);
  }
  close(channel[1]);
  waitpid(launcher, nullptr, 0);
  std::array<char, 200> text{};
  EXPECT_GT(read(channel[0], text.data(), text.size() - 1), 0);
  close(channel[0]);
  EXPECT_EQ(text.data(), "the launcher (process " + std::to_string(launcher) + ") ended");
}

// Both halves need more than the 7 s that a host is given, so they share the wait.
TEST(Processes, ACutLinkIsADeathButAStoppedRankIsNot) {
  ProcessJob paused({"north", "south"}, 1h, finish_and_exit);
  paused.signal(1, SIGSTOP);

  in_own_network([](const auto& switch_loopback) {
    ProcessJob cut({"north", "south"}, 1h);
    switch_loopback(false);
    EXPECT_THAT(cut.outcome(1).message, StartsWith("lost rank 0 (north): the host stopped"));
    EXPECT_THAT(cut.outcome(0).message, StartsWith("lost rank 1 (south): the host stopped"));
  });

  paused.signal(1, SIGCONT);
  paused.release();
  for (const int rank : {0, 1}) EXPECT_THAT(paused.outcome(rank), FieldsAre("", 0, false));
}

}  // namespace
}  // namespace farspan

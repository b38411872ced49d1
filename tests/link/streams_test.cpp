#include <atomic>

#include "link/fakes.h"
#include "link/support.h"
#include "sites/link/session.h"

namespace farspan {
namespace {

using Streams = LinkTest;

TEST_F(Streams, AreIndependentAndOutgrowTheirWindow) {
  SiteLink cloud(cloud_settings());
  SiteLink edge(edge_settings(cloud.port()));
  connect_sites(cloud, edge);
  const std::string large = noise(protocol::kWindow + 3'000'000, 1);
  auto sent = in_background([&] { edge.send(MessageKind::kActivation, large); });
  edge.send(MessageKind::kGradient, "");
  expect_exchange(edge, cloud);
  EXPECT_EQ(cloud.receive(MessageKind::kGradient, 0, 0), "");
  EXPECT_EQ(sent.wait_for(100ms), std::future_status::timeout);
  EXPECT_TRUE(cloud.receive(MessageKind::kActivation, 0, kAnySize) == large);
  sent.get();
}

TEST(Session, LetsStreamsTakeTurns) {
  protocol::Session session(1, "the cloud");
  ASSERT_TRUE(session.join({.own = 2, .peer = 1}, false));
  session.outbox(1).write(noise(1 << 20, 1));
  session.outbox(2).write(noise(1 << 20, 2));
  std::string bytes;
  session.write_frames(bytes, 1);
  session.outbox(0).write("urgent");
  session.write_frames(bytes, 4 * protocol::kMaxDataBytes);
  protocol::FrameReader reader;
  reader.feed(bytes);
  std::vector<int> order;
  while (const auto frame = reader.next())
    order.push_back(std::get<protocol::DataFrame>(*frame).stream);
  EXPECT_THAT(order, testing::ElementsAre(1, 2, 0, 1, 2));
}

TEST(Session, SendsInTheBackgroundOnlyWhenAskedAndWhenNothingElseWaits) {
  protocol::Session session(1, "the cloud");
  ASSERT_TRUE(session.join({.own = 2, .peer = 1}, false));
  const auto next_frames = [&] {
    std::string bytes;
    session.write_frames(bytes, 2 * protocol::kMaxDataBytes);
    protocol::FrameReader reader;
    reader.feed(bytes);
    std::vector<bool> in_background;
    while (const auto frame = reader.next())
      in_background.push_back(std::holds_alternative<protocol::BackgroundDataFrame>(*frame));
    return in_background;
  };
  session.outbox(protocol::kBackgroundStream).write(noise(1 << 20, 1));
  EXPECT_THAT(next_frames(), testing::IsEmpty());
  session.receive(protocol::BackgroundPositionFrame{});
  session.outbox(1).write(noise(3 * protocol::kMaxDataBytes, 2));
  EXPECT_THAT(next_frames(), testing::ElementsAre(false, false));
  EXPECT_THAT(next_frames(), testing::ElementsAre(false, true));
}

TEST_F(Streams, InTheBackgroundSurviveCutsAndEndWithTheirSession) {
  SiteLink cloud(cloud_settings());
  const Relay relay(cloud.port(), [random = std::mt19937(7)]() mutable -> int64_t {
    return 20'000 + random() % 400'000;
  });
  SiteLink edge(edge_settings(relay.port()));
  connect_sites(cloud, edge);
  const BackgroundStream from = cloud.open_background();
  const BackgroundStream to = edge.open_background();
  const std::string large = noise(3'000'000, 1);
  from.send(large);
  expect_exchange(edge, cloud);
  EXPECT_TRUE(to.receive(0, kAnySize) == large);

  connect_sites(cloud, edge);
  EXPECT_THROW(from.send("late"), Error);
  expect_exchange(edge, cloud);
}

TEST_F(Streams, StopWaitingForAnAbsentPeerOnRequest) {
  std::atomic<bool> gives_up = false;
  SiteLink::Settings settings = cloud_settings();
  settings.gives_up = [&] { return gives_up.load(); };
  SiteLink cloud(settings);
  {
    SiteLink edge(edge_settings(cloud.port()));
    connect_sites(cloud, edge);
  }
  auto received = in_background([&] { return next_handshake(cloud); });
  EXPECT_EQ(received.wait_for(100ms), std::future_status::timeout);
  gives_up = true;
  EXPECT_THROW(received.get(), LinkDown);
}

TEST_F(Streams, ResumeAtTheByteWhereTheyWereCut) {
  SiteLink cloud(cloud_settings());
  // One cut in four falls in the handshake or the greetings.
  const Relay relay(cloud.port(), [random = std::mt19937(7)]() mutable -> int64_t {
    const int64_t most = random() % 4 == 0 ? 3000 : 400'000;
    return 1 + random() % most;
  });
  SiteLink edge(edge_settings(relay.port()));
  connect_sites(cloud, edge);
  constexpr int kMessages = 20;
  std::vector<std::future<void>> threads;
  uint64_t seed = 0;
  for (const auto& ends : {std::pair(&edge, &cloud), std::pair(&cloud, &edge)}) {
    for (const MessageKind kind :
         {MessageKind::kStatistics, MessageKind::kActivation, MessageKind::kGradient}) {
      seed += kMessages;
      const auto message = [seed](int i) { return noise((seed + i) * 7919 % 100'000, seed + i); };
      threads.push_back(in_background([=] {
        for (int i = 0; i < kMessages; ++i) ends.first->send(kind, message(i));
      }));
      threads.push_back(in_background([=] {
        for (int i = 0; i < kMessages; ++i) {
          EXPECT_TRUE(ends.second->receive(kind, 0, kAnySize) == message(i)) << i;
        }
      }));
    }
  }
  for (auto& thread : threads) thread.get();
  EXPECT_GT(relay.cuts, 10);

  const std::string last = noise(1'000'000, 0);
  cloud.send(MessageKind::kHandshake, last);
  cloud.leave();
  EXPECT_TRUE(next_handshake(edge) == last);
  EXPECT_THROW(next_handshake(edge), PeerRestarted);
}

TEST_F(Streams, OutliveASilentConnection) {
  SiteLink cloud(cloud_settings());
  Relay relay(cloud.port());
  SiteLink::Settings settings = edge_settings(relay.port());
  settings.patience = 300ms;
  SiteLink edge(settings);
  connect_sites(cloud, edge);
  relay.blackhole = true;
  expect_exchange(edge, cloud);
  EXPECT_TRUE(logs("it was silent for 0.3 s"));
  EXPECT_TRUE(logs("reconnected to the cloud"));
}

TEST_F(Streams, GiveUpOnAPathThatPassesOnlyGreetings) {
  SiteLink cloud(cloud_settings());
  const Relay relay(cloud.port(), [] { return 8000; });
  SiteLink::Settings settings = edge_settings(relay.port());
  settings.timeout = 2s;
  SiteLink edge(settings);
  connect_sites(cloud, edge);
  edge.send(MessageKind::kActivation, noise(100'000, 1));
  EXPECT_THAT([&] { next_handshake(edge); }, ThrowsMessage<Error>(HasSubstr("carried no data")));
}

// One frame takes longer than the patience, so a link that redialled would never deliver it.
TEST_F(Streams, KeepASlowConnection) {
  SiteLink cloud(cloud_settings());
  Relay relay(cloud.port());
  SiteLink::Settings settings = edge_settings(relay.port());
  settings.patience = 500ms;
  SiteLink edge(settings);
  connect_sites(cloud, edge);
  relay.throttled = true;
  const std::string message = noise(16'000, 1);
  cloud.send(MessageKind::kHandshake, message);
  EXPECT_TRUE(next_handshake(edge) == message);
  relay.throttled = false;
}

TEST_F(Streams, TickForProgressAndNotForHeartbeats) {
  const SiteLink::Settings at_cloud = cloud_settings();
  SiteLink cloud(at_cloud);
  const SiteLink::Settings at_edge = edge_settings(cloud.port());
  SiteLink edge(at_edge);
  connect_sites(cloud, edge);
  const auto progress = [&] { return at_edge.activity->ticks(); };
  const auto is_idle = [&] {
    const uint64_t before = progress();
    std::this_thread::sleep_for(5 * at_edge.heartbeat);
    return progress() == before;
  };
  const std::function<void()> causes[] = {[&] { at_cloud.activity->tick(); },
                                          [&] { cloud.send(MessageKind::kHandshake, "x"); }};
  for (const auto& cause : causes) {
    ASSERT_TRUE(eventually(is_idle));
    const uint64_t before = progress();
    cause();
    EXPECT_TRUE(eventually([&] { return progress() > before; }));
  }
  EXPECT_TRUE(eventually(is_idle));
}

TEST_F(Streams, AreHiddenFromTheWatchdogsProbe) {
  const SiteLink::Settings at_cloud = cloud_settings();
  SiteLink cloud(at_cloud);
  SiteLink::Settings at_edge = edge_settings(cloud.port());
  at_edge.activity = at_cloud.activity;
  SiteLink edge(at_edge);
  connect_sites(cloud, edge);
  int sockets = 0;
  for (int fd = 0; fd < 1024; ++fd) {
    const std::optional<Endpoint> remote = remote_end(fd);
    const bool ours = remote && (remote == at_edge.address || local_end(fd) == at_edge.address);
    EXPECT_NE(at_cloud.activity->watches(fd), ours);
    sockets += ours ? 1 : 0;
  }
  EXPECT_EQ(sockets, 2);
}

}  // namespace
}  // namespace farspan

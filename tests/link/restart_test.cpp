#include "link/fakes.h"
#include "link/support.h"

namespace farspan {
namespace {

class Restart : public LinkTest {
 protected:
  // The newcomer's time-out passes twice over while the survivor works.
  static void expect_fresh_start(SiteLink& survivor, Activity& work, SiteLink::Settings settings) {
    survivor.send(MessageKind::kHandshake, "stale");
    settings.timeout = 500ms;
    const std::jthread worker([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(5ms)) work.tick();
    });
    SiteLink newcomer(settings);
    auto connected = in_background([&] { newcomer.await_peer(); });
    EXPECT_THROW(survivor.receive(MessageKind::kGradient, 0, 0), PeerRestarted);
    EXPECT_THROW(next_handshake(survivor), PeerRestarted);
    EXPECT_THROW(survivor.send(MessageKind::kHandshake, ""), PeerRestarted);
    EXPECT_EQ(connected.wait_for(2 * settings.timeout), std::future_status::timeout);
    survivor.await_peer();
    connected.get();
    expect_exchange(survivor, newcomer);
  }
};

TEST_F(Restart, OfTheEdge) {
  const SiteLink::Settings settings = cloud_settings();
  SiteLink cloud(settings);
  {
    SiteLink edge(edge_settings(cloud.port()));
    connect_sites(cloud, edge);
    edge.send(MessageKind::kHandshake, "unread");
  }
  expect_fresh_start(cloud, *settings.activity, edge_settings(cloud.port()));
}

TEST_F(Restart, OfTheCloud) {
  auto cloud = std::make_unique<SiteLink>(cloud_settings());
  const SiteLink::Settings settings = edge_settings(cloud->port());
  SiteLink edge(settings);
  connect_sites(*cloud, edge);
  cloud->send(MessageKind::kHandshake, "unread");
  cloud.reset();
  expect_fresh_start(edge, *settings.activity, cloud_settings(settings.address.port));
}

// Each await_peer() returns once for each session, so the sites must count the same.
TEST_F(Restart, InAnyOrderConverges) {
  SiteLink cloud(cloud_settings());
  SiteLink edge(edge_settings(cloud.port()));
  const auto play = [](SiteLink& link, int seed) {
    std::mt19937 random(seed);
    for (int round = 0; round < 60; ++round) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 3000));
      link.await_peer();
      try {
        if (random() % 3 > 0) link.send(MessageKind::kHandshake, std::to_string(round));
        if (random() % 3 == 0) link.leave();
      } catch (const PeerRestarted&) {  // NOLINT(bugprone-empty-catch): the peer was quicker
      }
    }
    link.await_peer();
  };
  auto played = in_background([&] { play(cloud, 1); });
  play(edge, 2);
  played.get();
  expect_exchange(edge, cloud);
}

TEST_F(Restart, ARefusalFollowsWhatWasSent) {
  SiteLink cloud(cloud_settings());
  SiteLink edge(edge_settings(cloud.port()));
  connect_sites(cloud, edge);
  cloud.send(MessageKind::kHandshake, "first");
  cloud.refuse("other\nmodel\x1b" + std::string(5000, 'x'));
  EXPECT_EQ(next_handshake(edge), "first");
  EXPECT_EQ(refusal_of([&] { next_handshake(edge); }),
            "the cloud refused: other model?" + std::string(protocol::kMaxReasonBytes - 12, 'x'));

  SiteLink next(edge_settings(cloud.port()));
  connect_sites(cloud, next);
  expect_exchange(next, cloud);
}

TEST_F(Restart, ASecondEdgeWaitsForTheFirstToGo) {
  SiteLink cloud(cloud_settings());
  auto first = std::make_unique<SiteLink>(edge_settings(cloud.port()));
  connect_sites(cloud, *first);
  SiteLink second(edge_settings(cloud.port()));
  auto connected = in_background([&] { second.await_peer(); });
  EXPECT_TRUE(logs("it is busy with another edge"));
  expect_exchange(*first, cloud);

  first.reset();
  EXPECT_THROW(next_handshake(cloud), PeerRestarted);
  cloud.await_peer();
  connected.get();
  expect_exchange(second, cloud);
}

TEST_F(Restart, EveryWaitEndsAtTheTimeOut) {
  SiteLink::Settings at_cloud = cloud_settings();
  at_cloud.timeout = 50ms;
  auto cloud = std::make_unique<SiteLink>(at_cloud);
  EXPECT_THAT([&] { cloud->await_peer(); },
              ThrowsMessage<Error>(HasSubstr("--timeout 0.05 s (no edge has connected)")));

  SiteLink::Settings at_edge = edge_settings(cloud->port());
  at_edge.timeout = 500ms;
  SiteLink edge(at_edge);
  EXPECT_THAT([&] { edge.await_peer(); }, ThrowsMessage<Error>(HasSubstr("made no progress")));

  cloud.reset();
  cloud = std::make_unique<SiteLink>(cloud_settings(at_edge.address.port));
  connect_sites(*cloud, edge);
  cloud.reset();
  const auto times_out = ThrowsMessage<Error>(
      AllOf(HasSubstr(at_edge.address.text()), HasSubstr("--timeout 0.5 s (Connection refused)")));
  EXPECT_THAT([&] { next_handshake(edge); }, times_out);
  EXPECT_THAT([&] { edge.send(MessageKind::kGradient, ""); }, times_out);
}

TEST_F(Restart, TheCloudBindsItsAddressAlone) {
  const SiteLink cloud(cloud_settings());
  SiteLink::Settings settings = cloud_settings(cloud.port());
  EXPECT_THAT(refusal_of([&] { const SiteLink twin(settings); }),
              HasSubstr("--listen " + settings.address.text() + ": Address already in use"));
  settings.address.host = "127.0.0.2";
  EXPECT_EQ(SiteLink(settings).port(), cloud.port());
}

}  // namespace
}  // namespace farspan

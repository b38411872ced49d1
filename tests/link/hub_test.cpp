#include "sites/link/hub.h"

#include <array>

#include "link/support.h"

namespace farspan {
namespace {

constexpr std::array kAnyUpdate{MessageRule{MessageKind::kUpdate, 0, 4 << 20}};

class Hubs : public LinkTest {
 protected:
  void SetUp() override {
    LinkTest::SetUp();
    change_site_keys(folder_, {.added = {"north", "south"}});
  }

  SiteLink::Settings settings_of(const std::string& name, uint16_t port = 0) {
    SiteLink::Settings settings = cloud_settings(port);
    settings.site = port == 0 ? SiteRole::kCoordinator : SiteRole::kMember;
    settings.key = folder_ / (name + ".pem");
    return settings;
  }

  static LinkHub::Session arrival_of(SiteLink& site, LinkHub& hub) {
    site.await_peer();
    std::vector<LinkHub::Session> arrivals;
    EXPECT_TRUE(eventually([&] { return !(arrivals = hub.take_arrivals()).empty(); }));
    return arrivals.at(0);
  }

  static std::string next_update(const LinkHub::Session& session) {
    std::optional<Message> message;
    EXPECT_TRUE(
        eventually([&] { return (message = session.try_receive(kAnyUpdate)).has_value(); }));
    return message.value_or(Message()).payload;
  }
};

TEST_F(Hubs, KeepEachSitesMessagesApartAndOutliveEachSite) {
  LinkHub hub(settings_of("coordinator"));
  auto north = std::make_unique<SiteLink>(settings_of("north", hub.port()));
  const LinkHub::Session first = arrival_of(*north, hub);
  SiteLink south(settings_of("south", hub.port()));
  const LinkHub::Session second = arrival_of(south, hub);
  EXPECT_EQ(first.site() + " " + second.site(), "north south");

  north->send(MessageKind::kUpdate, noise(300'000, 1));
  south.send(MessageKind::kUpdate, noise(200'000, 2));
  EXPECT_EQ(next_update(second), noise(200'000, 2));
  EXPECT_EQ(next_update(first), noise(300'000, 1));

  north.reset();
  north = std::make_unique<SiteLink>(settings_of("north", hub.port()));
  const LinkHub::Session again = arrival_of(*north, hub);
  EXPECT_THROW(first.try_receive(kAnyUpdate), PeerRestarted);
  EXPECT_TRUE(again.try_send(MessageKind::kHandshake, "to the north"));
  EXPECT_TRUE(second.try_send(MessageKind::kHandshake, "to the south"));
  EXPECT_EQ(next_handshake(*north), "to the north");
  EXPECT_EQ(next_handshake(south), "to the south");
  EXPECT_TRUE(
      logs("sent to the coordinator since the session began: update 300000 bytes in 1 message"));
}

TEST_F(Hubs, NeverBlockOnASiteThatDoesNotRead) {
  LinkHub hub(settings_of("coordinator"));
  SiteLink site(settings_of("north", hub.port()));
  const LinkHub::Session session = arrival_of(site, hub);
  const std::string update(3 << 20, 'u');
  int sent = 0;
  while (session.try_send(MessageKind::kUpdate, update)) ++sent;
  EXPECT_EQ(sent, 10);  // a window holds 32 MiB
  EXPECT_EQ(site.try_receive(kAnyUpdate, kHang).value_or(Message()).payload, update);
  EXPECT_TRUE(eventually([&] { return session.try_send(MessageKind::kUpdate, update); }));
}

TEST_F(Hubs, CheckALengthBeforeTheMessageHasArrived) {
  LinkHub hub(settings_of("coordinator"));
  SiteLink site(settings_of("north", hub.port()));
  const LinkHub::Session session = arrival_of(site, hub);
  auto sending =
      in_background([&] { site.send(MessageKind::kUpdate, std::string(40 << 20, 'u')); });
  EXPECT_THAT([&] { next_update(session); },
              ThrowsMessage<PeerLost>(HasSubstr("site north broke the protocol")));
  EXPECT_THAT([&] { sending.get(); }, ThrowsMessage<PeerLost>(HasSubstr("not 0 to 4194304")));
}

TEST_F(Hubs, TellASecondProcessWithTheSameKeyToWait) {
  LinkHub hub(settings_of("coordinator"));
  SiteLink site(settings_of("north", hub.port()));
  const LinkHub::Session session = arrival_of(site, hub);
  SiteLink::Settings settings = settings_of("north", hub.port());
  settings.timeout = 500ms;
  EXPECT_THROW(SiteLink(settings).await_peer(), LinkDown);
  EXPECT_TRUE(logs("busy with another process that has this site's key"));
  site.send(MessageKind::kUpdate, "still here");
  EXPECT_EQ(next_update(session), "still here");
}

TEST_F(Hubs, DropASiteWhoseKeyIsWithdrawnOrExpiresAndNoOther) {
  LinkHub hub(settings_of("coordinator"));
  SiteLink north(settings_of("north", hub.port()));
  const LinkHub::Session session = arrival_of(north, hub);
  SiteLink south(settings_of("south", hub.port()));
  arrival_of(south, hub);

  change_site_keys(folder_, {.added = {"brief"}, .withdrawn = {"south"}, .days = 3.0 / 86400});
  const auto is_distrusted =
      ThrowsMessage<InputError>(HasSubstr("does not trust this site's certificate"));
  EXPECT_THAT([&] { next_handshake(south); }, is_distrusted);
  SiteLink brief(settings_of("brief", hub.port()));
  brief.await_peer();
  EXPECT_THAT([&] { next_handshake(brief); }, is_distrusted);
  EXPECT_TRUE(logs("certificate has expired"));

  write("coordinator.pem", "half a file");
  EXPECT_TRUE(logs("the key file as it was stays in force"));
  north.send(MessageKind::kUpdate, "still here");
  EXPECT_EQ(next_update(session), "still here");
}

}  // namespace
}  // namespace farspan

#include "engine/star.h"

#include <unistd.h>

#include <future>

#include "net/listener.h"
#include "sites/link/keys.h"
#include "sites/star/member.h"
#include "train/coordinator.h"

namespace farspan {

void run_star(Cluster& cluster, const Job& job, int64_t sync_every, const fs::path& folder,
              const std::function<void(const Rank&, const Site&)>& body) {
  fs::remove_all(folder);
  change_site_keys(folder, {.added = {"site"}});
  const int listener = listen_on({"127.0.0.1", 0});
  const Endpoint address = local_end(listener).value_or(Endpoint());
  ::close(listener);
  const std::chrono::seconds timeout(60);
  const auto no_signal = [] { return 0; };

  Job central = job;
  central.run.out = folder / "out";
  CoordinatorSpec spec{
      .link = {SiteRole::kCoordinator, address, folder / "coordinator.pem", timeout},
      .terms = {.sync_every = sync_every, .tensors = trained_tensors(job.model)}};
  if (sync_every > 0) spec.outer = star::OuterSpec();
  auto coordinator = std::async(std::launch::async, [&] {
    Console console(/*muted=*/true);
    RunObserver nobody;
    return run_coordinator(central, spec, [&] { return no_signal; }, nobody, console);
  });

  const auto link = std::make_shared<SiteLink>(
      SiteLink::Settings{SiteRole::kMember, address, folder / "site.pem", timeout});
  cluster.run([&](const Rank& rank) {
    const Peer peer(rank.context, rank.world, SiteRole::kMember, rank.index == 0 ? link : nullptr);
    peer.await_session();
    const star::Terms terms =
        star::decode_terms(peer.receive(MessageKind::kHandshake, 0, star::kMostTermsBytes));
    body(rank, *star::make_member_site({peer, terms, job.run.last_step, true, no_signal}));
    peer.send(MessageKind::kDone, "");
  });
  EXPECT_EQ(coordinator.get(), 0);
}

}  // namespace farspan

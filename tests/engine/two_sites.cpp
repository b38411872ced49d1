#include "engine/two_sites.h"

#include <future>

#include "sites/link/keys.h"

namespace farspan {

void run_two_sites(const Cluster& edge, const Cluster& cloud, const fs::path& folder,
                   const SiteBody& body) {
  if (!fs::exists(folder / "edge.pem")) make_keys(folder);
  const auto open = [&](SiteRole site, const char* key, uint16_t port) {
    return std::make_shared<SiteLink>(SiteLink::Settings{.site = site,
                                                         .address = {"127.0.0.1", port},
                                                         .key = folder / key,
                                                         .timeout = std::chrono::seconds(30),
                                                         .activity = std::make_shared<Activity>(),
                                                         .log = [](const std::string&) {}});
  };
  const std::shared_ptr<SiteLink> listener = open(SiteRole::kCloud, "cloud.pem", 0);
  const std::shared_ptr<SiteLink> dialler = open(SiteRole::kEdge, "edge.pem", listener->port());
  const auto serve = [&](const Cluster& cluster, SiteRole site,
                         const std::shared_ptr<SiteLink>& link) {
    try {
      cluster.run([&](const Rank& rank) {
        const Peer peer(rank.context, rank.world, site, rank.index == 0 ? link : nullptr);
        peer.await_session();
        body(rank, peer);
      });
    } catch (const Error& error) {
      link->refuse(error.what());
      throw;
    }
    link->leave();
  };
  auto far = std::async(std::launch::async, [&] { serve(cloud, SiteRole::kCloud, listener); });
  serve(edge, SiteRole::kEdge, dialler);
  far.get();
}

}  // namespace farspan

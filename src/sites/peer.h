#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "comm/group.h"
#include "sites/link/site_link.h"
#include "sites/numbers.h"

namespace farspan {

// The other site, as one rank of this site sees it. Only rank 0 has the link, so what concerns the
// whole job goes to rank 0, across the link once, and out to the other ranks.
//
// Note [Lost peer]: when the other site is lost, this site's ranks may be anywhere in a pass. Rank
// 0 then drops what it would send and makes up zeros for what it would receive, so that all ranks
// finish the pass in good order. They learn of the loss together, when the next collective call
// here throws PeerLost, and such a call always comes before an optimizer update.
class Peer {
 public:
  // `role` is this site's. `link` is null on every rank but the first.
  Peer(RankContext context, Group ranks, SiteRole role, std::shared_ptr<SiteLink> link);

  const RankContext& context() const { return context_; }
  const Group& ranks() const { return ranks_; }  // of this site
  SiteRole own_role() const { return role_; }
  std::string name() const { return fmt::format("the {}", facts_of(role_).peer); }
  SiteLink& link() const { return *link_; }  // on rank 0 alone

  // Collective. Waits for the other site to begin a new session.
  void await_session() const;

  // These two act on rank 0 alone, from any thread. They keep a failure for the next collective
  // call.
  void send(MessageKind kind, std::string_view payload) const;
  std::optional<std::string> try_receive(MessageKind kind, int64_t bytes) const;

  // On rank 0 alone; see SiteLink::open_background().
  std::optional<BackgroundStream> open_background() const;

  // Collective. Whether all was sent and received until now, so that no zeros were made up.
  bool has_missed_nothing() const;

  // The rest are collective. They throw the same on every rank: PeerLost, or InputError if the
  // other site has refused the job.

  // What `on_first_rank` returns or throws there, on every rank.
  std::string broadcast(const std::function<std::string()>& on_first_rank) const;
  // The other site's next message, on every rank.
  std::string receive(MessageKind kind, int64_t least, int64_t most) const;
  // Throws if send() or try_receive() has failed. It does not wait for the other site.
  void check() const;
  // Sends rank 0's numbers, and returns as many from the other site.
  OptionalNumbers exchange(const OptionalNumbers& numbers) const;
  // The element-wise maximum over every rank of both sites.
  OptionalNumbers max_over_job(const OptionalNumbers& mine) const;

 private:
  struct Failure {
    std::mutex mutex;
    std::exception_ptr error;
  };

  std::exception_ptr exchange_failure(std::exception_ptr error) const;

  RankContext context_;
  Group ranks_;
  SiteRole role_;
  std::shared_ptr<SiteLink> link_;
  std::shared_ptr<Failure> failure_ = std::make_shared<Failure>();
};

}  // namespace farspan

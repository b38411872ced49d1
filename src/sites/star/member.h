#pragma once

#include <functional>
#include <memory>

#include "sites/peer.h"
#include "sites/site.h"
#include "sites/star/terms.h"

namespace farspan::star {

// One site's place in a star, for one session.
struct Membership {
  Peer peer;
  Terms terms;  // which have passed check_same_model()
  int64_t last_step = 0;
  bool overlaps = true;  // otherwise it takes no local step while its change is under way
  std::function<int()> stop_signal;  // see Uplink
};

std::unique_ptr<Site> make_member_site(Membership membership);

}  // namespace farspan::star

#pragma once

#include <memory>

#include "sites/messages_v1.h"
#include "sites/paired_resume.h"
#include "sites/peer.h"
#include "sites/site.h"

namespace farspan {

// The Site of an edge or of its cloud, for one session. The edge has the data, both ends of the
// model and the result, and the cloud runs the layers in between. `encoding` is for activations and
// their gradients. Throws InputError if a micro-batch is too large to cross the link.
std::unique_ptr<Site> make_split_site(const Peer& peer, Encoding encoding,
                                      const link_v1::PlanLimits& limits,
                                      const PairTerms& terms = {});

}  // namespace farspan

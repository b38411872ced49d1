#pragma once

#include <functional>

#include "base/console.h"
#include "frontends/cli/host.h"
#include "frontends/cli/site_job.h"

// farspan coordinator, and how farspan train --join comes by its job.
namespace farspan {

// Returns 0, or the signal for which it has saved and stopped.
int run_coordinator_command(const Options& options, Host& host);

// Finds the faults in a site's options, model and data that do not depend on the coordinator's
// flags, and leaves the model and the tokens in their caches.
void check_before_joining(Options options, int ranks, Host& host, Console& console,
                          Activity& activity);

// Collective; may throw PeerLost. Takes the coordinator's flags, and gives all the options to
// `prepare`. Throws InputError if this site cannot take part.
SiteJob join_job(Options options, const std::function<JobInputs(Options)>& prepare,
                 const Peer& peer);

}  // namespace farspan

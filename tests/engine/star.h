#pragma once

#include <functional>

#include "engine/support.h"
#include "sites/site.h"
#include "train/job.h"

namespace farspan {

// Runs `body` on every rank of `cluster`, as the one site of a coordinator on another thread. The
// body must take all the job's steps. Local steps have an exact wire and a plain outer step.
void run_star(Cluster& cluster, const Job& job, int64_t sync_every, const fs::path& folder,
              const std::function<void(const Rank&, const Site&)>& body);

}  // namespace farspan

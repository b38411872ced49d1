#pragma once

#include "base/console.h"
#include "cli/host.h"
#include "train/job.h"
#include "watch/activity.h"

namespace farspan {

// Checks the options, finds or fetches the model, and tokenizes the data. Throws InputError.
Job prepare_job(const Options& options, bool is_cloud, int ranks, Host& host, Console& console,
                Activity& activity);

}  // namespace farspan

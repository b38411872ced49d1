#pragma once

#include "frontends/cli/host.h"
#include "frontends/cli/options.h"

namespace farspan {

// Prints how many of the data's tokens a cloud could recover, for several splits of the model.
void run_audit(const Options& options, Host& host);

}  // namespace farspan

#pragma once

#include <string>
#include <vector>

#include "report/run_log.h"

namespace farspan {

// HTML: a row of results for each run, then remarks on those that are incomplete.
std::string draw_summary(const std::vector<RunLog>& runs);

// HTML: the options in which the runs differ, then those that they share. Nothing if no run has
// any.
std::string draw_options(const std::vector<RunLog>& runs);

}  // namespace farspan

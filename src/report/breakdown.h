#pragma once

#include <string>
#include <vector>

#include "report/run_log.h"

namespace farspan {

// Each is a <figure> with a bar for every run, split into parts and on one scale, or nothing if no
// run has the total.
std::string draw_time_breakdown(const std::vector<RunLog>& runs);
std::string draw_traffic_breakdown(const std::vector<RunLog>& runs);
std::string draw_memory_breakdown(const std::vector<RunLog>& runs);

}  // namespace farspan

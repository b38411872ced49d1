#pragma once

#include <string>
#include <vector>

#include "base/file.h"

namespace farspan {

// One HTML page that compares the runs, and needs no network and no script. Each path is a run's
// output folder or a metrics file. A missing, empty or malformed file is an InputError.
std::string make_report(const std::vector<fs::path>& runs);

}  // namespace farspan

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "frontends/cli/options.h"
#include "sites/link/keys.h"

namespace farspan {

struct Invocation {
  Options options;
  // The checkpoint to export, or the runs to report. With no command, the text to print.
  std::vector<std::string> operands;
  SiteKeyChanges keys;  // of farspan keygen
};

// Flags win over the config file. Throws InputError.
Invocation parse_arguments(const std::vector<std::string>& arguments);

}  // namespace farspan

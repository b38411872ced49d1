#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/options.h"

namespace farspan {

struct Invocation {
  enum class Command : uint8_t { kPrint, kTrain, kCloud, kKeygen, kExport };
  Command command = Command::kPrint;
  Options options;
  std::string operand;  // the text to print, or the checkpoint to export
};

// Flags win over the config file. Throws InputError.
Invocation parse_arguments(const std::vector<std::string>& arguments);

}  // namespace farspan

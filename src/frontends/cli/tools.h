#pragma once

#include "frontends/cli/arguments.h"

// The commands that need no model.
namespace farspan {

void run_report(const Invocation& invocation);
void run_keygen(const Invocation& invocation);

}  // namespace farspan

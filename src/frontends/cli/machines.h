#pragma once

#include <string>

#include "frontends/cli/options.h"
#include "planner/cost_model.h"

namespace farspan {

// Collective. The machines that farspan plan is for. What the options leave out is measured on
// `ranks`, each of which speaks for its own machine.
Machines find_machines(const Options& options, const Group& ranks, c10::Device device);

// Whether they are an edge and a cloud.
bool plans_a_split(const Options& options);

std::string describe_machines(const Machines& machines);

}  // namespace farspan

#pragma once

#include "base/file.h"
#include "frontends/module/module_state.h"

namespace farspan {

// What is saved beside a wrapped model's weights.
struct Extras {
  // An optimizer's tensors that have the shapes of the shards: by weight, then by name.
  std::map<size_t, std::map<std::string, at::Tensor>> optimizer_state;
  std::string notes;  // all else, the same on every replica
};

// Collective. What the folder held stays whole until the new save is.
void save_module(ShardedModuleState& model, const fs::path& folder, const Extras& extras);

// Collective, on any number of replicas at any level. Unless every rank can read its part, nothing
// changes.
Extras load_module(ShardedModuleState& model, const fs::path& folder);

// Collective. One weight, whole, on the CPU.
at::Tensor whole_weight(ShardedModuleState& model, size_t weight);
// Collective. The same for `values` that are sharded as the weight is, such as optimizer state.
at::Tensor whole_values(ShardedModuleState& model, size_t weight, const at::Tensor& values);

}  // namespace farspan

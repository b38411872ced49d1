#pragma once

#include <map>
#include <string>

#include "base/file.h"
#include "comm/sites.h"
#include "shard/sharded.h"

// Hugging Face folders. One tensor at a time is whole, and non-finite weights are refused.
namespace farspan {

// Collective. The owners of the masters send them to the first rank, which writes them in fp32.
// An edge fetches the other tensors from its cloud, where the same call sends them; both hear.
void export_model(const Sharded& model, const std::map<std::string, Shape>& shapes,
                  const std::map<std::string, std::string>& assets, const fs::path& folder,
                  const Sites& sites);

// `source` is a checkpoint, or a run's output folder, which stands for its newest.
// Returns the checkpoint's folder.
fs::path export_checkpoint(const fs::path& source, const fs::path& folder, at::ScalarType dtype);

}  // namespace farspan

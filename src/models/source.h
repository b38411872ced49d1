#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "checkpoint/format/safetensors.h"
#include "models/engines.h"
#include "parallel/zero/slice.h"

namespace farspan {

// A model as users name it: tiny, a folder, or a repository on the hub.
struct ModelName {
  std::string name;
  std::string revision;  // on the hub; empty for the main one
};

// What training has made of a base model: the tensors of a peft adapter, or of a checkpoint. A
// tensor with a weight's name replaces that weight, and LoRA factors add their product to theirs.
struct Overlay {
  std::string origin;  // its folder
  std::map<std::string, Shape> shapes;
  // Into flat fp32 values on the CPU.
  std::function<void(const std::string& name, const Region&, const at::Tensor& values)> read;
  std::map<std::string, double> scales;  // of each module that has LoRA factors
  double dropout = 0;                    // with which those were trained
  uint64_t fingerprint = 0;
  bool is_tied = false;   // its embedding is its head too
  bool is_whole = false;  // it replaces every weight
  // Its factors are not merged into the weights, but are the first values of the run's adapters.
  bool is_trained = false;
};

// A model as the user gave it, checked and ready to load. models/changes.h adds to it.
struct ModelSource {
  std::shared_ptr<const Architecture> architecture;
  // Files that an export copies beside the weights: config.json and the tokenizer's.
  Assets assets;
  WeightIndex weights;  // by tensor name; empty means random initialization from a seed
  std::vector<std::string> warnings;

  std::vector<Overlay> overlays;  // in the order in which they apply
  // That of `weights`, if tokens or an overlay have changed `architecture` since.
  std::shared_ptr<const Architecture> stored_architecture;
  std::vector<std::string> added_tokens;  // which no training has seen yet
  // The seed that an overlay's run drew its base model from, if that has no weights.
  std::optional<uint64_t> required_seed;
  // How to find this model again, and if the last overlay is an adapter, how to find the base.
  ModelName given;
  std::optional<ModelName> adapter_base;

  static ModelSource tiny(const Engines& engines);
  // Reads the small files alone.
  static ModelSource open_config(const fs::path& folder, const Engines& engines);
  // Throws InputError unless the folder's tensors are exactly those that its config.json describes.
  static ModelSource open(const fs::path& folder, const Engines& engines);

  bool has_weights() const;
  const Architecture& base() const {
    return stored_architecture ? *stored_architecture : *architecture;
  }

  // A hash of the base model's config, of bytes sampled from every tensor, and of merged overlays.
  uint64_t fingerprint() const { return hash_weights(base().fingerprint()); }
  // The same without the config, so that it is equal in both engines.
  uint64_t hash_weights(uint64_t hash = 0) const;

  // Writes the initial values of a region of a weight, or of a LoRA adapter, into flat `values`.
  // They do not depend on the layout.
  void read(const std::string& name, const Region& region, uint64_t seed,
            const at::Tensor& values) const;
  // Initializes the masters, without holding more than a part of a tensor in another format.
  void fill(const std::vector<Slice>& slices, uint64_t seed, Activity& activity) const;
};

}  // namespace farspan

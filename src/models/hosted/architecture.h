#pragma once

#include "models/hosted/library.h"

namespace farspan {

// A model that transformers computes. `config` is the text of its config.json, and `file` names
// that. `stored` has the tensors of its files, and is empty for a new model.
std::shared_ptr<const Architecture> hosted_architecture(const ModelLibrary& library,
                                                        const std::string& config,
                                                        const std::string& file,
                                                        const TensorShapes& stored);

// Of the text of a config.json, without what has no bearing on the mathematics.
uint64_t hash_config(const std::string& config);

}  // namespace farspan

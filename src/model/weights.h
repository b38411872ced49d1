#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "model/config.h"
#include "shard/parameter.h"
#include "split/linear.h"

namespace farspan {

struct BlockWeights {
  std::unique_ptr<Parameter> attention_norm;
  Linear query_key_value;
  Linear attention_out;
  std::unique_ptr<Parameter> mlp_norm;
  Linear gate_up;
  Linear down;
};

// A decoder's parameters on one rank of a tensor-parallel group: their names in a Hugging Face
// folder, and how each is split. They hold no memory until they are put in buckets.
struct DecoderWeights {
  DecoderWeights(const ModelConfig& config, int rank, int ranks);

  // The embedding, each block, and the head unless it is tied. The last block has the final norm.
  std::vector<Unit> units() const;
  static int block_unit(int64_t layer) { return 1 + static_cast<int>(layer); }
  static constexpr int kEmbeddingUnit = 0;
  int head_unit() const { return head ? block_unit(std::ssize(blocks)) : kEmbeddingUnit; }

  std::unique_ptr<Parameter> embedding;
  std::vector<BlockWeights> blocks;
  std::unique_ptr<Parameter> final_norm;
  std::unique_ptr<Parameter> head;  // null if tied
};

constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
constexpr const char* kHeadName = "lm_head.weight";

// Every tensor of the model, by name.
std::map<std::string, Shape> tensor_shapes(const ModelConfig& config);

}  // namespace farspan

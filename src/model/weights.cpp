#include "model/weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace farspan {
namespace {

// A dimension that the ranks split: `groups` runs of `grain` indices that must stay together.
// Where there are fewer groups than ranks, several ranks hold each.
struct Axis {
  int64_t groups;
  int64_t grain = 1;
  int64_t length() const { return groups * grain; }
};

struct Output {
  const char* name;
  Axis axis;
};

class Splitter {
 public:
  Splitter(const ModelConfig& config, int rank, int ranks)
      : width_(config.width), rank_(rank), ranks_(ranks) {}

  std::unique_ptr<Parameter> replicated(const std::string& name) const {
    return std::make_unique<Parameter>(
        std::vector<Piece>{{name, Region::whole({width_}), {0, ranks_}}});
  }

  std::unique_ptr<Parameter> table(const std::string& name, Axis tokens) const {
    return make([&](int rank) {
      return std::vector{piece(name, {tokens.length(), width_}, 0, tokens, rank)};
    });
  }

  // Linears that read the same input, as one product split by output.
  Linear column(const std::string& prefix, const std::vector<Output>& outputs, bool bias) const {
    const auto joined = [&](const char* suffix, const Shape& rest) {
      return make([&](int rank) {
        std::vector<Piece> pieces;
        for (const auto& [name, axis] : outputs) {
          Shape shape = rest;
          shape.insert(shape.begin(), axis.length());
          pieces.push_back(piece(prefix + name + suffix, shape, 0, axis, rank));
        }
        return pieces;
      });
    };
    return {joined(".weight", {width_}), bias ? joined(".bias", {}) : nullptr};
  }

  // A linear split by input.
  Linear row(const std::string& name, Axis input, bool bias) const {
    return {make([&](int rank) {
              return std::vector{piece(name + ".weight", {width_, input.length()}, 1, input, rank)};
            }),
            bias ? replicated(name + ".bias") : nullptr};
  }

 private:
  Piece piece(std::string name, Shape shape, int dimension, Axis axis, int rank) const {
    const int holders = static_cast<int>(std::max<int64_t>(1, ranks_ / axis.groups));
    const Interval part = even_part(axis.groups, ranks_ / holders, rank / holders);
    return {std::move(name),
            Region::slice(std::move(shape), dimension, part.start * axis.grain,
                          part.length * axis.grain),
            {rank - rank % holders, holders}};
  }

  // Rank 0 has the longest part of every axis.
  template <typename PiecesOf>
  std::unique_ptr<Parameter> make(const PiecesOf& pieces_of) const {
    return std::make_unique<Parameter>(pieces_of(rank_), true, Parameter(pieces_of(0)).count());
  }

  int64_t width_;
  int rank_;
  int ranks_;
};

}  // namespace

DecoderWeights::DecoderWeights(const ModelConfig& config, int rank, int ranks) {
  const Splitter split(config, rank, ranks);
  const Axis tokens{config.vocabulary};
  const Axis heads{config.heads, config.head_width};
  const Axis key_heads{config.key_heads, config.head_width};
  const Axis features{config.mlp_width};

  embedding = split.table(kEmbeddingName, tokens);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string at = fmt::format("model.layers.{}.", layer);
    blocks.push_back({
        split.replicated(at + "input_layernorm.weight"),
        split.column(at + "self_attn.",
                     {{"q_proj", heads}, {"k_proj", key_heads}, {"v_proj", key_heads}},
                     config.attention_bias),
        split.row(at + "self_attn.o_proj", heads, config.attention_bias),
        split.replicated(at + "post_attention_layernorm.weight"),
        split.column(at + "mlp.", {{"gate_proj", features}, {"up_proj", features}},
                     config.mlp_bias),
        split.row(at + "mlp.down_proj", features, config.mlp_bias),
    });
  }
  final_norm = split.replicated("model.norm.weight");
  if (!config.tied) head = split.table(kHeadName, tokens);
}

std::vector<Unit> DecoderWeights::units() const {
  std::vector<Unit> units{{"embedding", {embedding.get()}}};
  for (const BlockWeights& block : blocks) {
    std::vector<Parameter*> parameters{block.attention_norm.get(), block.mlp_norm.get()};
    if (&block == &blocks.back()) parameters.push_back(final_norm.get());
    for (const Linear* linear :
         {&block.query_key_value, &block.attention_out, &block.gate_up, &block.down}) {
      parameters.push_back(linear->weight.get());
      if (linear->bias) parameters.push_back(linear->bias.get());
    }
    units.push_back({fmt::format("layer {}", &block - blocks.data()), parameters});
  }
  if (head) units.push_back({"head", {head.get()}});
  return units;
}

std::map<std::string, Shape> tensor_shapes(const ModelConfig& config) {
  const DecoderWeights weights(config, 0, 1);
  std::map<std::string, Shape> shapes;
  for (const Unit& unit : weights.units()) {
    for (const Parameter* parameter : unit.parameters) {
      for (const Piece& piece : parameter->pieces()) shapes[piece.name] = piece.region.shape;
    }
  }
  return shapes;
}

}  // namespace farspan

#include "models/hosted/weights.h"

#include <fmt/format.h>

#include <algorithm>

namespace farspan {
namespace {

// The weights of linears, and those of experts, which the files hold one by one or as a stack. A
// convolution's kernel is too narrow to be taken for such a stack.
bool is_matmul_weight(const std::vector<Piece>& pieces, const ModelFacts& model) {
  constexpr int64_t kLeastExpertWidth = 16;
  const Shape& shape = pieces[0].region.shape;
  if (shape.size() == 3) return std::min(shape[1], shape[2]) >= kLeastExpertWidth;
  return shape.size() == 2 &&
         (pieces.size() > 1 || std::ranges::count(model.linears, module_of(pieces[0].name)) > 0);
}

}  // namespace

HostedWeights::HostedWeights(const HostedDescription& model, const LoraConfig& lora)
    : units_{{"the outer weights"}, {"embedding"}},
      head_unit_(model.facts.tied ? kEmbeddingUnit
                                  : kFirstLayerUnit + static_cast<int>(model.facts.num_layers)) {
  for (int64_t layer = 0; layer < model.facts.num_layers; ++layer)
    units_.push_back({fmt::format("layer {}", layer)});
  if (!model.facts.tied) units_.push_back({"head"});

  for (size_t unit = 0; unit < units_.size(); ++unit) {
    const int64_t layer = static_cast<int64_t>(unit) - kFirstLayerUnit;
    for (const HostedParameter& described : model.units.at(unit)) {
      std::vector<Piece> pieces;
      pieces.reserve(described.pieces.size());
      for (const auto& [name, shape] : described.pieces)
        pieces.push_back({name, Region::whole(shape), {}});
      Parameter& parameter = parameters_.emplace_back(pieces, lora.trains_fused(pieces));
      if (described.keeps_fp32) parameter.dtype = at::kFloat;
      parameter.quantizable =
          layer >= 0 && layer < model.facts.num_layers && is_matmul_weight(pieces, model.facts);
      units_[unit].parameters.push_back(&parameter);
    }
  }
  if (lora.rank > 0) add_adapters(model.facts, lora);
}

void HostedWeights::add_adapters(const ModelFacts& facts, const LoraConfig& lora) {
  std::map<std::string, std::pair<Unit*, Shape>> places;
  for (Unit& unit : units_) {
    for (const Parameter* parameter : unit.parameters)
      places[parameter->pieces()[0].name] = {&unit, parameter->shape()};
  }
  for (const std::string& linear : facts.linears) {
    if (!lora.adapts(linear)) continue;
    const auto& [unit, shape] = places.at(linear + ".weight");
    unit->parameters.push_back(
        &parameters_.emplace_back(linear + kLoraA, Shape{lora.rank, shape[1]}));
    unit->parameters.push_back(
        &parameters_.emplace_back(linear + kLoraB, Shape{shape[0], lora.rank}));
    adapted_.push_back(linear);
  }
}

std::vector<Unit> HostedWeights::units_of(const std::vector<Chunk>& chunks) const {
  std::vector<Unit> held;
  held.reserve(units_.size());
  for (const Unit& unit : units_) held.push_back({unit.name});
  for (const Chunk& chunk : chunks) {
    if (chunk.starts_model || chunk.ends_model) held[kOuterUnit] = units_[kOuterUnit];
    if (chunk.starts_model) held[kEmbeddingUnit] = units_[kEmbeddingUnit];
    if (chunk.ends_model) held[head_unit_] = units_[head_unit_];
    const int first = layer_unit(chunk.layers.start);
    std::copy_n(units_.begin() + first, chunk.layers.length, held.begin() + first);
  }
  return held;
}

}  // namespace farspan

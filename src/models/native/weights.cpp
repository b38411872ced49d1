#include "models/native/weights.h"

#include <fmt/format.h>

#include "base/error.h"
#include "base/hash.h"

namespace farspan {
namespace {

// A dimension that tensor parallelism splits, in `groups` indivisible groups such as heads. If
// there are fewer groups than ranks (as with few KV heads), each is replicated on several ranks.
struct Axis {
  int64_t groups;
  int64_t group_size = 1;

  int64_t length() const { return groups * group_size; }
};

// A linear as the Hugging Face folder stores it. Its outputs are its axes, concatenated.
struct Module {
  std::string name;
  std::vector<Axis> outputs;
};

// Gives each axis its own module, or all axes to one fused module (such as GPT-2's c_attn).
std::vector<Module> modules_of(const std::string& prefix, const std::vector<std::string>& names,
                               const std::vector<Axis>& axes) {
  if (names.size() == 1) return {{prefix + names[0], axes}};
  std::vector<Module> modules;
  modules.reserve(names.size());
  for (size_t i = 0; i < names.size(); ++i) modules.push_back({prefix + names[i], {axes[i]}});
  return modules;
}

// Makes one rank's parameters, split as in Megatron.
class Splitter {
 public:
  Splitter(const ModelConfig& config, const LoraConfig& lora, int rank, int ranks)
      : config_(config), lora_(lora), rank_(rank), ranks_(ranks) {}

  std::unique_ptr<Parameter> replicated(const std::string& name, const Shape& shape) const {
    return make_parameter([&](int /*rank*/) {
      return std::vector<Piece>{{name, Region::whole(shape), {0, ranks_}}};
    });
  }

  Norm norm(const std::string& name, int64_t size) const {
    return {replicated(name + ".weight", {size}),
            config_.layer_norm ? replicated(name + ".bias", {size}) : nullptr};
  }

  // A vocabulary-parallel embedding or output head.
  std::unique_ptr<Parameter> vocab_parallel(const std::string& name) const {
    return split_by_output({{name, {{config_.vocab_size}}}}, "", {config_.hidden_size});
  }

  // Fuses linears that read the same input into one column-parallel matmul.
  Projection column(const std::vector<Module>& modules, bool bias) const {
    Projection result{{split_by_output(modules, ".weight", {config_.hidden_size}),
                       bias ? split_by_output(modules, ".bias", {}) : nullptr}};
    result.weight->quantizable = true;
    int64_t first = 0;
    for (const Module& module : modules) {
      auto up = split_by_output({module}, kLoraB, {lora_.rank});
      const int64_t outputs = up->shape()[0];
      if (lora_.adapts(module.name)) {
        result.adapters.push_back(
            {{replicated(module.name + kLoraA, {lora_.rank, config_.hidden_size})},
             std::move(up),
             first,
             hash_text(module.name)});
      }
      first += outputs;
    }
    return result;
  }

  // A row-parallel linear.
  Projection row(const std::string& name, Axis input, bool bias) const {
    Projection result{{split_by_input(name + ".weight", config_.hidden_size, input),
                       bias ? replicated(name + ".bias", {config_.hidden_size}) : nullptr}};
    result.weight->quantizable = true;
    if (lora_.adapts(name)) {
      result.adapters.push_back({{split_by_input(name + kLoraA, lora_.rank, input)},
                                 replicated(name + kLoraB, {config_.hidden_size, lora_.rank}),
                                 0,
                                 hash_text(name)});
    }
    return result;
  }

 private:
  std::unique_ptr<Parameter> split_by_output(const std::vector<Module>& modules, const char* suffix,
                                             const Shape& rest) const {
    return make_parameter([&](int rank) {
      std::vector<Piece> pieces;
      for (const auto& [name, outputs] : modules) {
        Shape shape = rest;
        shape.insert(shape.begin(), 0);
        for (const Axis axis : outputs) shape[0] += axis.length();
        int64_t start = 0;
        for (const Axis axis : outputs) {
          pieces.push_back(piece(name + suffix, shape, 0, axis, rank));
          pieces.back().region.corner[0] += std::exchange(start, start + axis.length());
        }
      }
      return pieces;
    });
  }

  std::unique_ptr<Parameter> split_by_input(const std::string& name, int64_t outputs,
                                            Axis input) const {
    return make_parameter([&](int rank) {
      return std::vector{piece(name, {outputs, input.length()}, 1, input, rank)};
    });
  }

  Piece piece(std::string name, Shape shape, int dimension, Axis axis, int rank) const {
    const int tp_replicas = static_cast<int>(std::max<int64_t>(1, ranks_ / axis.groups));
    const Interval part = even_part(axis.groups, ranks_ / tp_replicas, rank / tp_replicas);
    return {std::move(name),
            Region::slice(std::move(shape), dimension, part.start * axis.group_size,
                          part.length * axis.group_size),
            {rank - rank % tp_replicas, tp_replicas}};
  }

  // Pads to the size on rank 0, which has the longest part of every axis.
  template <typename PiecesOf>
  std::unique_ptr<Parameter> make_parameter(const PiecesOf& pieces_of) const {
    return std::make_unique<Parameter>(pieces_of(rank_), lora_.trains_fused(pieces_of(0)),
                                       Parameter(pieces_of(0)).count());
  }

  const ModelConfig& config_;
  const LoraConfig& lora_;

  int rank_;
  int ranks_;
};

void enlist(Unit& unit, const std::unique_ptr<Parameter>& parameter) {
  if (parameter) unit.parameters.push_back(parameter.get());
}

void enlist(Unit& unit, const Norm& norm) {
  enlist(unit, norm.weight);
  enlist(unit, norm.bias);
}

void enlist(Unit& unit, const Projection& projection) {
  enlist(unit, projection.weight);
  enlist(unit, projection.bias);
  for (const Adapter& adapter : projection.adapters) {
    enlist(unit, adapter.down.weight);
    enlist(unit, adapter.up);
  }
}

}  // namespace

DecoderWeights::DecoderWeights(const ModelConfig& config, const LoraConfig& lora, int rank,
                               int ranks) {
  const ModuleNames& names = config.names;
  const Splitter split(config, lora, rank, ranks);
  const Axis heads{config.num_heads, config.head_dim};
  const Axis num_kv_heads{config.num_kv_heads, config.head_dim};
  const Axis features{config.intermediate_size};

  embedding = split.vocab_parallel(names.embedding_weight());
  if (!names.positions.empty()) {
    positions = split.replicated(names.root + names.positions + ".weight",
                                 {config.max_positions, config.hidden_size});
  }
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    const std::string at = fmt::format("{}{}{}.", names.root, names.blocks, layer);
    const auto head_norm = [&](const std::string& name) {
      return name.empty() ? Norm() : split.norm(at + name, config.head_dim);
    };
    blocks.push_back({
        split.norm(at + names.attention_norm, config.hidden_size),
        split.column(modules_of(at, names.query_key_value, {heads, num_kv_heads, num_kv_heads}),
                     config.attention_in_bias),
        head_norm(names.query_norm),
        head_norm(names.key_norm),
        split.row(at + names.attention_out, heads, config.attention_out_bias),
        split.norm(at + names.mlp_norm, config.hidden_size),
        split.column(modules_of(at, names.mlp_in, std::vector(names.mlp_in.size(), features)),
                     config.mlp_bias),
        split.row(at + names.mlp_out, features, config.mlp_bias),
    });
  }
  final_norm = split.norm(names.root + names.final_norm, config.hidden_size);
  if (!config.tied) head = split.vocab_parallel(kHeadName);
}

std::vector<Unit> DecoderWeights::units() const {
  std::vector<Unit> units{{"embedding", {embedding.get()}}};
  enlist(units[0], positions);
  for (const BlockWeights& block : blocks) {
    Unit& unit = units.emplace_back(Unit{fmt::format("layer {}", &block - blocks.data()), {}});
    for (const Norm* norm :
         {&block.attention_norm, &block.query_norm, &block.key_norm, &block.mlp_norm}) {
      enlist(unit, *norm);
    }
    if (&block == &blocks.back()) enlist(unit, final_norm);
    for (const Projection* projection :
         {&block.query_key_value, &block.attention_out, &block.mlp_in, &block.mlp_out}) {
      enlist(unit, *projection);
    }
  }
  if (head) units.push_back({"head", {head.get()}});
  return units;
}

std::vector<Unit> DecoderWeights::units_of(const std::vector<Chunk>& chunks) const {
  std::vector<Unit> all = units();
  std::vector<bool> used(all.size());
  for (const Chunk& chunk : chunks) {
    if (chunk.starts_model) used[kEmbeddingUnit] = true;
    if (chunk.ends_model) used[head_unit()] = true;
    std::fill_n(used.begin() + layer_unit(chunk.layers.start), chunk.layers.length, true);
  }
  for (size_t unit = 0; unit < all.size(); ++unit) {
    if (!used[unit]) all[unit].parameters.clear();
  }
  return all;
}

}  // namespace farspan

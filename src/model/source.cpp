#include "model/source.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "model/weights.h"

namespace farspan {
namespace {

constexpr int64_t kValuesAtOnce = int64_t{1} << 20;
constexpr int64_t kSampleBytes = 4096;

using Location = WeightIndex::Location;

at::ScalarType dtype_of(const Location& location) {
  static const std::map<std::string, at::ScalarType> kTypes = {
      {"F32", at::kFloat}, {"BF16", at::kBFloat16}, {"F16", at::kHalf}, {"F64", at::kDouble}};
  const auto found = kTypes.find(location.entry.dtype);
  if (found == kTypes.end()) {
    throw InputError("{}: {} has dtype {}; weights must be F32, BF16, F16 or F64",
                     location.file.string(), location.entry.name, location.entry.dtype);
  }
  return found->second;
}

// Values [first, first + out.numel()) of a stored tensor.
void read_values(const File& file, const Location& location, int64_t first, const at::Tensor& out) {
  for (int64_t done = 0; done < out.numel(); done += kValuesAtOnce) {
    const at::Tensor part = out.slice(0, done, done + kValuesAtOnce);
    const at::Tensor stored = at::empty({part.numel()}, dtype_of(location));
    file.read_at(location.entry.offset + (first + done) * stored.element_size(), stored.data_ptr(),
                 stored.nbytes());
    part.copy_(stored);
  }
}

bool same_values(const Location& first, const Location& second) {
  if (first.entry.shape != second.entry.shape) return false;
  const File first_file = File::open(first.file);
  const File second_file = File::open(second.file);
  const int64_t count = count_of(first.entry.shape);
  for (int64_t done = 0; done < count; done += kValuesAtOnce) {
    const at::Tensor pair = at::empty({2, std::min(kValuesAtOnce, count - done)}, at::kFloat);
    read_values(first_file, first, done, pair[0]);
    read_values(second_file, second, done, pair[1]);
    if (!pair[0].equal(pair[1])) return false;
  }
  return true;
}

// Leaves out what transformers derives, and adds the prefix that a bare decoder's names lack.
void normalise_names(WeightIndex& index) {
  std::map<std::string, Location> renamed;
  for (auto& [name, location] : index.tensors) {
    if (name.ends_with("rotary_emb.inv_freq")) continue;
    const bool bare = name.starts_with("layers.") || name.starts_with("embed_tokens.") ||
                      name.starts_with("norm.");
    renamed[bare ? "model." + name : name] = std::move(location);
  }
  index.tensors = std::move(renamed);
}

void settle_tied_head(ModelSource& source) {
  auto& tensors = source.weights.tensors;
  if (!source.config.tied || !tensors.contains(kHeadName)) return;
  const auto [embedding, only_head] = tensors.try_emplace(kEmbeddingName, tensors.at(kHeadName));
  if (only_head || same_values(embedding->second, tensors.at(kHeadName))) {
    tensors.erase(kHeadName);
    return;
  }
  source.config.tied = false;
  source.assets["config.json"] = untie_config(source.assets["config.json"]);
  source.warnings.push_back(
      fmt::format("config.json ties {} to the embedding, but the weights hold a different one; "
                  "both are trained, untied",
                  kHeadName));
}

void check_tensors(const ModelSource& source, const fs::path& folder) {
  const std::map<std::string, Shape> shapes = tensor_shapes(source.config);
  for (const auto& [name, location] : source.weights.tensors) {
    const auto wanted = shapes.find(name);
    if (wanted == shapes.end()) {
      throw InputError("{} holds {}, which is no part of the model that config.json describes",
                       location.file.string(), location.entry.name);
    }
    if (wanted->second != location.entry.shape) {
      throw InputError("{}: {} has shape {}, but config.json makes it {}", location.file.string(),
                       name, location.entry.shape, wanted->second);
    }
    dtype_of(location);
  }
  for (const auto& [name, shape] : shapes) {
    if (!source.weights.tensors.contains(name)) {
      throw InputError("the weights in {} lack {}, which config.json calls for", folder.string(),
                       name);
    }
  }
}

// A standard normal that is a function of the key and the index alone (Box and Muller).
float normal_at(uint64_t key, int64_t index) {
  const uint64_t bits = mix(key, index);
  const float radius = std::sqrt(-2 * std::log(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
  const float turn = static_cast<float>(bits & 0xffffff) * 0x1p-24F;
  return radius * std::cos(2 * std::numbers::pi_v<float> * turn);
}

void draw_values(uint64_t key, double deviation, int64_t first, const at::Tensor& out) {
  auto* values = out.data_ptr<float>();
  at::parallel_for(0, out.numel(), 1 << 14, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      values[i] = static_cast<float>(deviation) * normal_at(key, first + i);
    }
  });
}

}  // namespace

const std::vector<std::string>& asset_names() {
  static const std::vector<std::string> kNames = {
      "config.json",     "generation_config.json",  "tokenizer.json",    "tokenizer_config.json",
      "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json",
      "merges.txt",      "chat_template.jinja",     "chat_template.json"};
  return kNames;
}

ModelSource ModelSource::tiny() {
  return {ModelConfig::parse(tiny_config(), "tiny"), {{"config.json", tiny_config()}}};
}

ModelSource ModelSource::open(const fs::path& folder) {
  ModelSource source;
  for (const std::string& name : asset_names()) {
    if (name == "config.json" || fs::is_symlink(folder / name) || fs::exists(folder / name)) {
      source.assets[name] = read_file(folder / name, kAssetByteLimit);
    }
  }
  source.config = ModelConfig::parse(source.assets["config.json"], folder / "config.json");
  if (source.assets.contains("tokenizer.json")) source.tokenizer = folder / "tokenizer.json";

  source.weights = WeightIndex::read(folder);
  if (source.weights.tensors.empty()) return source;
  normalise_names(source.weights);
  settle_tied_head(source);
  check_tensors(source, folder);
  return source;
}

uint64_t ModelSource::fingerprint() const {
  uint64_t hash = config.fingerprint();
  for (const auto& [name, location] : weights.tensors) {
    const File file = File::open(location.file);
    std::string sample(std::min(kSampleBytes, location.entry.bytes), '\0');
    const int64_t slack = location.entry.bytes - std::ssize(sample);
    for (const int64_t offset : {int64_t{0}, slack / 2, slack}) {
      file.read_at(location.entry.offset + offset, sample.data(), sample.size());
      hash = hash_text(sample, hash);
    }
  }
  return hash;
}

void ModelSource::fill(const std::vector<Slice>& slices, uint64_t seed, Activity& activity) const {
  for (const Slice& slice : slices) {
    const auto& [name, region, holders] = slice.piece;
    const auto for_each_run = [&, &own = region](const auto& write) {
      for_each_shared_run(own, Region::whole(own.shape), [&](const SharedRun& run) {
        write(run.in_second, slice.master.narrow(0, run.in_first, run.count));
      });
    };
    if (!weights.tensors.empty()) {
      const Location& location = weights.tensors.at(name);
      const File file = File::open(location.file);
      for_each_run(
          [&](int64_t first, const auto& out) { read_values(file, location, first, out); });
      if (!all_finite(slice.master)) {
        throw InputError("{}: {} holds a NaN or an infinity", location.file.string(), name);
      }
    } else if (region.shape.size() >= 2) {
      const uint64_t key = hash_text(name, seed);
      for_each_run([&](int64_t first, const at::Tensor& out) {
        draw_values(key, config.initial_deviation, first, out);
      });
    } else {
      slice.master.fill_(name.ends_with(".bias") ? 0 : 1);
    }
    activity.tick();
  }
}

}  // namespace farspan

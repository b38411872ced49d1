#include "model/config.h"

#include <fmt/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"

namespace farspan {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kLargestSize = int64_t{1} << 24;
constexpr int kDeepestConfig = 32;

// An object of config.json. A null value counts as absent.
class Fields {
 public:
  Fields(const Json& object, const std::string& file) : object_(object), file_(file) {}

  const Json* find(const char* key) const {
    const auto found = object_.find(key);
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

  [[noreturn]] void refuse(const char* key, const std::string& rule) const {
    const Json* value = find(key);
    throw InputError("{}: {} is {}; {}", file_, key,
                     value != nullptr ? value->dump().substr(0, 200) : "missing", rule);
  }

  int64_t size(const char* key, std::optional<int64_t> fallback = std::nullopt) const {
    const Json* value = find(key);
    if (value == nullptr && fallback) return *fallback;
    if (value == nullptr || !value->is_number_integer() || *value < 1 || *value > kLargestSize) {
      refuse(key, fmt::format("it must be a whole number from 1 to {}", kLargestSize));
    }
    return value->get<int64_t>();
  }

  double number(const char* key, std::optional<double> fallback = std::nullopt) const {
    const Json* value = find(key);
    if (value == nullptr && fallback) return *fallback;
    if (value == nullptr || !value->is_number() || *value < 0) {
      refuse(key, "it must be a number that is not negative");
    }
    return value->get<double>();
  }

  double positive(const char* key, std::optional<double> fallback = std::nullopt) const {
    const double value = number(key, fallback);
    if (value == 0) refuse(key, "it must be positive");
    return value;
  }

  bool flag(const char* key, bool fallback) const {
    const Json* value = find(key);
    if (value != nullptr && !value->is_boolean()) refuse(key, "it must be true or false");
    return value != nullptr ? value->get<bool>() : fallback;
  }

  std::string text(const char* key, const std::string& fallback) const {
    const Json* value = find(key);
    if (value != nullptr && !value->is_string()) refuse(key, "it must be a string");
    return value != nullptr ? value->get<std::string>() : fallback;
  }

  Fields object(const char* key) const {
    static const Json kEmpty = Json::object();
    const Json* value = find(key);
    if (value != nullptr && !value->is_object()) refuse(key, "it must be an object");
    return {value != nullptr ? *value : kEmpty, file_};
  }

 private:
  const Json& object_;
  const std::string& file_;
};

Json parse_object(std::string_view text, const std::string& file) {
  Json json;
  try {
    json = Json::parse(text, [&](int depth, Json::parse_event_t, const Json&) {
      if (depth > kDeepestConfig) throw InputError("{} is nested too deeply", file);
      return true;
    });
  } catch (const Json::exception& error) {
    const std::string what = error.what();
    throw InputError("{} is not valid JSON in UTF-8: {}", file, what.substr(what.find("] ") + 2));
  }
  if (!json.is_object()) throw InputError("{} must hold a JSON object", file);
  return json;
}

// Llama 3 slows the waves that are longer than its first context, and blends those in between.
float stretch_as_llama3(float frequency, const Fields& rope, int64_t positions) {
  const double factor = rope.positive("factor");
  const double low = rope.positive("low_freq_factor");
  const double high = rope.positive("high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor", "it must exceed low_freq_factor");
  const auto context =
      static_cast<double>(rope.size("original_max_position_embeddings", positions));
  const double turns = context * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
  return static_cast<float>(frequency * (kept + (1 - kept) / factor));
}

std::vector<float> rotary_frequencies_of(const Fields& top, const ModelConfig& config) {
  const bool old_form = top.find("rope_scaling") != nullptr;
  const Fields rope = top.object(old_form ? "rope_scaling" : "rope_parameters");
  for (const Fields& fields : {top, rope}) {
    if (fields.number("partial_rotary_factor", 1) != 1) {
      fields.refuse("partial_rotary_factor", "only 1 is supported");
    }
  }
  if (top.flag("rope_interleaved", false)) top.refuse("rope_interleaved", "it is not supported");
  const char* type_key = rope.find("rope_type") != nullptr ? "rope_type" : "type";
  const std::string type = rope.text(type_key, "default");
  if (type != "default" && type != "linear" && type != "llama3") {
    rope.refuse(type_key, "the supported kinds of rotary scaling are default, linear and llama3");
  }

  const auto base =
      static_cast<float>(rope.positive("rope_theta", top.positive("rope_theta", 1e4)));
  std::vector<float> frequencies;
  for (int64_t i = 0; i < config.head_width; i += 2) {
    // In fp32, as transformers does: late positions magnify the last bit.
    float frequency = 1 / std::pow(base, static_cast<float>(i) / config.head_width);
    if (type == "linear") frequency /= static_cast<float>(rope.positive("factor"));
    if (type == "llama3") frequency = stretch_as_llama3(frequency, rope, config.positions);
    frequencies.push_back(frequency);
  }
  return frequencies;
}

void refuse_unsupported(const Fields& fields) {
  if (fields.text("model_type", "") != "llama") {
    fields.refuse("model_type", "the supported family is llama");
  }
  const std::string activation = fields.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    fields.refuse("hidden_act", "only silu is supported");
  }
  if (fields.find("quantization_config") != nullptr) {
    fields.refuse("quantization_config",
                  "quantized weights cannot be trained; use the model's "
                  "fp32, bf16 or fp16 release");
  }
  if (fields.object("auto_map").find("AutoModelForCausalLM") != nullptr) {
    fields.refuse("auto_map", "a model with code of its own is not supported");
  }
  if (!fields.flag("is_causal", true)) fields.refuse("is_causal", "only true is supported");
}

bool can_split(const ModelConfig& config, int64_t tp) {
  return config.heads % tp == 0 && (config.key_heads % tp == 0 || tp % config.key_heads == 0) &&
         tp <= std::min(config.vocabulary, config.mlp_width);
}

}  // namespace

ModelConfig ModelConfig::parse(std::string_view json, const std::string& file) {
  const Json object = parse_object(json, file);
  const Fields fields(object, file);
  refuse_unsupported(fields);

  ModelConfig config;
  config.vocabulary = fields.size("vocab_size");
  config.width = fields.size("hidden_size");
  config.mlp_width = fields.size("intermediate_size");
  config.layers = fields.size("num_hidden_layers");
  config.heads = fields.size("num_attention_heads");
  config.key_heads = fields.size("num_key_value_heads", config.heads);
  config.head_width = fields.size("head_dim", config.width / config.heads);
  config.positions = fields.size("max_position_embeddings", 2048);
  config.norm_epsilon = fields.number("rms_norm_eps", 1e-6);
  config.initial_deviation = fields.number("initializer_range", 0.02);
  config.attention_dropout = fields.number("attention_dropout", 0);
  config.attention_bias = fields.flag("attention_bias", false);
  config.mlp_bias = fields.flag("mlp_bias", false);
  config.tied = fields.flag("tie_word_embeddings", false);

  if (config.heads % config.key_heads != 0) {
    fields.refuse("num_key_value_heads", "it must divide num_attention_heads");
  }
  if (config.head_width == 0 || config.head_width % 2 != 0) {
    throw InputError(
        "{}: heads are {} wide (head_dim, or hidden_size / num_attention_heads); "
        "rotary positions need a positive, even width",
        file, config.head_width);
  }
  if (config.attention_dropout >= 1) fields.refuse("attention_dropout", "it must be below 1");
  if (const Json* padding = fields.find("pad_token_id")) {
    if (!padding->is_number_integer() || *padding < -config.vocabulary ||
        *padding >= config.vocabulary) {
      fields.refuse("pad_token_id", "it must be a token of the vocabulary");
    }
    config.padding_token = (padding->get<int64_t>() + config.vocabulary) % config.vocabulary;
  }
  config.rotary_frequencies = rotary_frequencies_of(fields, config);
  return config;
}

void ModelConfig::check_split(int tp) const {
  if (can_split(*this, tp)) return;
  std::vector<std::string> sizes;
  for (int64_t size = 1; size <= heads; ++size) {
    if (can_split(*this, size)) sizes.push_back(std::to_string(size));
  }
  throw InputError(
      "--tp {} cannot split {} attention heads with {} key/value heads evenly; "
      "choose {}",
      tp, heads, key_heads, show_list(sizes, "or"));
}

uint64_t ModelConfig::fingerprint() const {
  // Frequencies are rounded, because pow() may differ in its last bit between hosts.
  return hash_text(fmt::format("{} {} {} {} {} {} {} {} {} {} {} {} {} {:.2e}", vocabulary, width,
                               mlp_width, layers, heads, key_heads, head_width, norm_epsilon,
                               attention_dropout, attention_bias, mlp_bias, tied,
                               padding_token.value_or(-1), fmt::join(rotary_frequencies, " ")));
}

std::string tiny_config() {
  return R"({
  "architectures": ["LlamaForCausalLM"],
  "model_type": "llama",
  "vocab_size": 256,
  "hidden_size": 128,
  "intermediate_size": 384,
  "num_hidden_layers": 4,
  "num_attention_heads": 4,
  "num_key_value_heads": 4,
  "max_position_embeddings": 256,
  "hidden_act": "silu",
  "rms_norm_eps": 1e-06,
  "rope_theta": 10000.0,
  "bos_token_id": null,
  "eos_token_id": null,
  "tie_word_embeddings": false
}
)";
}

std::string untie_config(std::string_view json) {
  Json object = Json::parse(json);
  object["tie_word_embeddings"] = false;
  return object.dump(2) + "\n";
}

}  // namespace farspan

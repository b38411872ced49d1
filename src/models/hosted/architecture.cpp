#include "models/hosted/architecture.h"

#include <nlohmann/json.hpp>

#include <array>

#include "base/error.h"
#include "base/hash.h"
#include "base/json.h"
#include "checkpoint/format/assets.h"
#include "models/hosted/stage.h"

namespace farspan {
namespace {

// Keys of config.json that have no bearing on what a model computes.
constexpr std::array kIncidental = {"_name_or_path", "architectures",       "bos_token_id",
                                    "dtype",         "eos_token_id",        "torch_dtype",
                                    "use_cache",     "transformers_version"};

void erase_incidental(nlohmann::json& fields) {
  for (const char* key : kIncidental) fields.erase(key);
  for (nlohmann::json& value : fields) {
    if (value.is_object()) erase_incidental(value);
  }
}

class HostedArchitecture final : public Architecture {
 public:
  HostedArchitecture(ModelLibrary library, std::string file, uint64_t fingerprint,
                     std::shared_ptr<const HostedModel> model, HostedDescription description)
      : Architecture(description.facts),
        library_(std::move(library)),
        file_(std::move(file)),
        fingerprint_(fingerprint),
        model_(std::move(model)),
        description_(std::move(description)) {}

  uint64_t fingerprint() const override { return fingerprint_; }
  bool supports_tp(int tp) const override { return tp == 1; }

  void check_tp(int tp) const override {
    if (tp == 1) return;
    throw InputError(
        "--tp {} needs the native engine, and this model runs on --engine transformers; divide it "
        "with --zero 3 or --pp instead",
        tp);
  }

  void check_division(const Division& division, const NamedTensors& example) const override {
    model_->check(division, example);
  }

  std::unique_ptr<ModelWeights> weights(const LoraConfig& lora, int /*tp*/) const override {
    return std::make_unique<HostedWeights>(description_, lora);
  }

  std::unique_ptr<CausalLm> make_stage(const LoraConfig& lora, TensorParallelGroup& group,
                                       const StageSpec& spec) const override {
    return std::make_unique<HostedStage>(*model_, description_, lora, group, spec);
  }

  std::optional<std::string> name_of_stored(const std::string& stored) const override {
    const auto found = description_.names.find(stored);
    return found == description_.names.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<at::Tensor> draw(const std::string& tensor, uint64_t seed) const override {
    return model_->draw(tensor, seed);
  }

  std::shared_ptr<const Architecture> with(Vocabulary vocabulary, Assets& assets) const override {
    OrderedJson config = parse_json(assets.at(kConfigName), file_);
    const auto change = [&](OrderedJson& fields, bool has_vocabulary) {
      if (vocabulary.size != vocab_size && has_vocabulary) fields["vocab_size"] = vocabulary.size;
      if (vocabulary.tied != tied) fields["tie_word_embeddings"] = vocabulary.tied;
    };
    const bool is_nested = config.contains("text_config") && config["text_config"].is_object();
    change(config, !is_nested || config.contains("vocab_size"));
    if (is_nested) change(config["text_config"], true);
    assets[kConfigName] = config.dump(2) + "\n";

    TensorShapes stored = stored_shapes(*this);
    const Shape matrix = stored.at(stored_name(*this, embedding));
    if (!vocabulary.tied) stored.try_emplace(stored_name(*this, head), matrix);
    for (const std::string& tensor : {embedding, head, module_of(head) + ".bias"}) {
      const auto found = stored.find(stored_name(*this, tensor));
      if (found != stored.end()) found->second.at(0) = vocabulary.size;
    }
    return hosted_architecture(library_, assets[kConfigName], file_, stored);
  }

 private:
  ModelLibrary library_;
  std::string file_;
  uint64_t fingerprint_;
  std::shared_ptr<const HostedModel> model_;
  HostedDescription description_;
};

}  // namespace

// The file's own keys are hashed, so that the defaults of a newer transformers change nothing.
uint64_t hash_config(const std::string& config) {
  nlohmann::json fields = nlohmann::json::parse(config);
  erase_incidental(fields);
  return hash_text(fields.dump(), hash_text("transformers"));
}

std::shared_ptr<const Architecture> hosted_architecture(const ModelLibrary& library,
                                                        const std::string& config,
                                                        const std::string& file,
                                                        const TensorShapes& stored) {
  std::shared_ptr<const HostedModel> model = library(config, file, stored);
  HostedDescription description = model->describe();
  description.facts.engine = Engine::kTransformers;
  return std::make_shared<HostedArchitecture>(library, file, hash_config(config), std::move(model),
                                              std::move(description));
}

}  // namespace farspan

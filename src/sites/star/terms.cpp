#include "sites/star/terms.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace farspan::star {
namespace {

constexpr int kStarVersion = 1;

void check_same_tensors(const Terms& terms, TensorShapes own) {
  constexpr const char* kRemedy = "give it the same --model and --chat-template as this site";
  for (const auto& [name, shape] : terms.tensors) {
    const auto found = own.extract(name);
    if (found && found.mapped() == shape) continue;
    throw InputError("the coordinator trains {} of shape {}, and this site {}; {}", name, shape,
                     found ? fmt::format("has it with shape {}", found.mapped()) : "does not",
                     kRemedy);
  }
  if (!own.empty())
    throw InputError("this site trains {}, and the coordinator does not; {}", own.begin()->first,
                     kRemedy);
}

}  // namespace

std::string encode_terms(const Terms& terms) {
  nlohmann::json tensors = nlohmann::json::array();
  for (const auto& [name, shape] : terms.tensors)
    tensors.push_back({{"name", name}, {"shape", shape}});
  const nlohmann::json fields{{"star", kStarVersion},
                              {"site", terms.site},
                              {"run", terms.run},
                              {"engine", terms.model.engine},
                              {"architecture", terms.model.architecture},
                              {"config", terms.model.config},
                              {"weights", terms.model.weights},
                              {"flags", terms.flags},
                              {"sync_every", terms.sync_every},
                              {"wire", wire_name(terms.wire)},
                              {"tensors", tensors}};
  return fields.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Terms decode_terms(std::string_view text) {
  if (!text.starts_with('{'))
    throw InputError(
        "--join has reached a cloud, and no coordinator; an edge dials it with --cloud");
  const JsonField fields = JsonField::parse_stored(text, "the coordinator's handshake");
  fields["star"].require(fields["star"].integer() == kStarVersion,
                         "run the same release of Farspan at all sites");
  const auto word = [](const JsonField& field) { return printable(field.text()); };
  Terms terms{.site = word(fields["site"]),
              .run = word(fields["run"]),
              .model = {word(fields["engine"]), word(fields["architecture"]),
                        word(fields["config"]), word(fields["weights"])},
              .sync_every = fields["sync_every"].integer(),
              .wire = parse_wire(word(fields["wire"]))};
  for (const auto& [name, value] : fields["flags"].members())
    terms.flags[printable(name)] = word(value);
  for (const JsonField& tensor : fields["tensors"].items())
    terms.tensors.push_back({word(tensor["name"]), tensor["shape"].shape()});
  return terms;
}

void check_same_model(const Terms& terms, const ModelIdentity& own, const TensorShapes& trained,
                      const std::string& name) {
  const ModelIdentity& theirs = terms.model;
  const bool has_same_engine = own.engine == theirs.engine;
  const bool has_same_config =
      has_same_engine ? own.architecture == theirs.architecture : own.config == theirs.config;
  if (!has_same_config || own.weights != theirs.weights) {
    throw InputError("--model {} has other {} than the coordinator's; give all the same one", name,
                     has_same_config ? "weights" : "settings in config.json");
  }
  if (!has_same_engine && own.is_drawn) {
    throw InputError(
        "--model {} has no weights, and each engine draws its own; use the coordinator's --engine "
        "{}",
        name, theirs.engine);
  }
  check_same_tensors(terms, trained);
}

}  // namespace farspan::star

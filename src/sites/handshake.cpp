#include "sites/handshake.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <sstream>

#include "base/error.h"
#include "base/text.h"

namespace farspan {
namespace {

constexpr int64_t kHandshakeByteLimit = 4096;
// Fields are pairs of words, and the first release refuses a name that it does not know. It does
// ignore one last word, so that word is a list of additions, separated by commas; see
// docs/protocol.md.
constexpr auto kValueWords = std::to_array<std::pair<std::string_view, std::string Handshake::*>>({
    {"initializer_range=", &Handshake::initializer_range},
    {"transformers=", &Handshake::transformers_version},
});
constexpr auto kSwitchWords = std::to_array<std::pair<std::string_view, bool Handshake::*>>({
    {"evaluates_first", &Handshake::evaluates_first},
    {"pairs_saves", &Handshake::pairs_saves},
    {"mirrors", &Handshake::mirrors},
    {"outliers", &Handshake::separates_outliers},
});
// The field `wire` then says int8, which is what a peer that ignores this word gets.
constexpr std::string_view kInt4Word = "int4";

std::string encode_handshake(const Handshake& handshake) {
  std::map<std::string, std::string> fields{{"config", handshake.config_hash},
                                            {"weights", handshake.weights_hash},
                                            {"stages", std::to_string(handshake.stages)},
                                            {"replicas", std::to_string(handshake.replicas)}};
  std::vector<std::string> additions;
  if (const auto& order = handshake.order) {
    if (order->wire == Wire::kInt4) additions.emplace_back(kInt4Word);
    fields["wire"] = wire_name(order->wire == Wire::kInt4 ? Wire::kInt8 : order->wire);
    fields["evaluates"] = order->evaluates ? "1" : "0";
    fields["traces"] = order->traces ? "1" : "0";
    fields["trains"] = order->trains ? "1" : "0";
    fields.insert(order->flags.begin(), order->flags.end());
  }
  std::string text;
  for (const auto& [name, value] : fields) text += fmt::format("{} {}\n", name, value);
  for (const auto& [word, is_on] : kSwitchWords) {
    if (handshake.*is_on) additions.emplace_back(word);
  }
  for (const auto& [word, value] : kValueWords) {
    if (!(handshake.*value).empty())
      additions.push_back(fmt::format("{}{}", word, handshake.*value));
  }
  return additions.empty() ? text : fmt::format("{}{}\n", text, fmt::join(additions, ","));
}

class HandshakeReader {
 public:
  explicit HandshakeReader(const std::string& text) {
    if (std::ranges::any_of(text, [](char c) { return c != '\n' && (c < ' ' || c > '~'); })) {
      throw InputError("the other site's handshake is not plain text");
    }
    std::istringstream words(text);
    for (std::string name, value; words >> name;) {
      if (words >> value) {
        fields_[name] = value;
      } else {
        last_word_ = name;
      }
    }
  }

  Handshake read(bool from_edge) {
    Handshake handshake{.config_hash = take("config"),
                        .weights_hash = take("weights"),
                        .stages = take_number("stages", 1, 1024),
                        .replicas = take_number("replicas", 1, 1 << 16)};
    bool wants_int4 = false;
    for (const std::string& addition : split(last_word_, ',')) {
      if (addition == kInt4Word) wants_int4 = true;
      for (const auto& [word, is_on] : kSwitchWords) {
        if (addition == word) handshake.*is_on = true;
      }
      for (const auto& [word, value] : kValueWords) {
        if (addition.starts_with(word)) handshake.*value = addition.substr(word.size());
      }
    }
    if (from_edge) {
      handshake.order = {parse_wire(take("wire")), take_number("evaluates", 0, 1) == 1,
                         take_number("traces", 0, 1) == 1, take_number("trains", 0, 1) == 1,
                         fields_};
      if (wants_int4) handshake.order->wire = Wire::kInt4;
    } else if (!fields_.empty()) {
      refuse_unknown_field(fields_.begin()->first);
    }
    return handshake;
  }

 private:
  std::string take(const std::string& name) {
    auto field = fields_.extract(name);
    if (!field) throw InputError("the other site's handshake lacks '{}'", name);
    return field.mapped();
  }

  int take_number(const std::string& name, int least, int most) {
    const std::string text = take(name);
    int value = -1;
    std::from_chars(text.data(), text.data() + text.size(), value);
    if (value < least || value > most)
      throw InputError("the other site's '{}' is {}; it must be from {} to {}", name, text, least,
                       most);
    return value;
  }

  std::map<std::string, std::string> fields_;
  std::string last_word_;
};

}  // namespace

void refuse_unknown_field(const std::string& name) {
  throw InputError(
      "the other site asks for '{}', which this release does not know; run the same release at "
      "both",
      name);
}

Handshake shake_hands(const Peer& peer, const Handshake& own, const std::string& model) {
  peer.send(MessageKind::kHandshake, encode_handshake(own));
  Handshake theirs = HandshakeReader(peer.receive(MessageKind::kHandshake, 0, kHandshakeByteLimit))
                         .read(peer.own_role() == SiteRole::kCloud);
  // The first release never sends an initializer range, so a missing one proves no difference. A
  // newer peer that sent none has the usual range, and refuses the job itself if ours differs.
  const bool same_config =
      theirs.config_hash == own.config_hash &&
      (theirs.initializer_range.empty() || theirs.initializer_range == own.initializer_range);
  if (same_config && theirs.transformers_version != own.transformers_version) {
    throw InputError("this site has transformers {}, and {} has {}; install one version at both",
                     own.transformers_version, peer.name(), theirs.transformers_version);
  }
  if (same_config && theirs.weights_hash == own.weights_hash) return theirs;
  throw InputError(
      "the sites hold different models: --model {} here has other {} than {}'s; give both the same "
      "one",
      model, same_config ? "weights" : "settings in config.json, or another --engine,",
      peer.name());
}

}  // namespace farspan

#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "sites/star/fragments.h"

namespace farspan::star {

// Hashes of a starting model. Engines describe one model differently, so two that differ compare
// its config.json instead.
struct ModelIdentity {
  std::string engine;
  std::string architecture;  // as that engine reads it
  std::string config;
  std::string weights;
  bool is_drawn = false;  // from the seed; this is not sent
};

// What the coordinator tells a site first.
struct Terms {
  std::string site;  // the name in its certificate
  std::string run;   // a hash of the settings that decide the result
  ModelIdentity model;
  std::map<std::string, std::string> flags;  // by name, without the dashes
  int64_t sync_every = 0;                    // 0 if every step sums the gradients
  Wire wire = Wire::kExact;
  std::vector<TensorFacts> tensors;
};

constexpr int64_t kMostTermsBytes = 16 << 20;

std::string encode_terms(const Terms& terms);
// Throws InputError.
Terms decode_terms(std::string_view text);

// Throws InputError unless this site has the coordinator's model, and trains the same tensors of
// it. `name` is the value of --model.
void check_same_model(const Terms& terms, const ModelIdentity& own, const TensorShapes& trained,
                      const std::string& name);

}  // namespace farspan::star

#pragma once

#include <functional>

#include "audit/front_layers.h"
#include "comm/wires.h"

namespace farspan {

// What a cloud's operator can do to recover an edge's tokens from its activations. An attacker has
// only the starting model, which the cloud holds too. It never sees any of the user's data.
class Attacker {
 public:
  // Runs every token of the vocabulary through `front`, which must outlive this. `embedding` is the
  // model's, and `encoding` is how activations cross the link.
  Attacker(FrontLayers& front, const at::Tensor& embedding, Encoding encoding);

  // Both take one sample's activations as the cloud gets them, [token, hidden size], and give ids.

  // Takes the token whose activation in a table is most like each one.
  at::Tensor look_up(const at::Tensor& activations) const;
  // Goes from left to right. After the tokens found so far, it tries others in the order of the
  // table, until one gives the activation that was seen.
  at::Tensor search(const at::Tensor& activations, const std::function<void()>& on_token) const;

 private:
  struct Match {
    int64_t token = 0;
    double error = INFINITY;  // relative to the activation
  };

  at::Tensor features_of(const at::Tensor& activations) const;
  double error_of_wire(int64_t length) const;
  Match find_next(const at::Tensor& prefix, const at::Tensor& activation, double tolerance) const;

  FrontLayers& front_;
  Encoding encoding_;
  at::Tensor centre_;
  at::Tensor probe_;  // from activations to the part of them that tells their token
  at::Tensor table_;  // [vocabulary, features]
};

}  // namespace farspan

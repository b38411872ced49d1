#pragma once

#include <map>
#include <optional>
#include <string>

#include "sites/peer.h"

namespace farspan {

// What each site tells the other at the start of a session.
struct Handshake {
  std::string config_hash;   // of the model's mathematics
  std::string weights_hash;  // of that, and of samples of its weights
  // The standard deviation of the initial weights, if they are drawn with one that is not the
  // usual.
  std::string initializer_range;
  std::string transformers_version;  // if that library computes the model
  // Whether the site can measure the held-out loss as a session starts. The first release cannot.
  bool evaluates_first = false;
  // Whether it can save by time and after a failure, and mirror; see Note [Halves]. The first
  // release cannot.
  bool pairs_saves = false;
  bool mirrors = false;  // from an edge: it wants the cloud's checkpoints
  // Whether it knows the format of Note [Outliers], and int4 activations. The first release does
  // not.
  bool separates_outliers = false;
  int stages = 1;
  int replicas = 1;

  // The job, which only the edge knows.
  struct Order {
    Wire wire = Wire::kExact;
    bool evaluates = false;
    bool traces = false;
    bool trains = true;
    std::map<std::string, std::string> flags;  // by name, without the dashes
  };
  std::optional<Order> order;
};

// Throws the InputError for a field or a flag of the other site's that this release lacks.
[[noreturn]] void refuse_unknown_field(const std::string& name);

// Collective; may throw PeerLost. Sends this site's handshake, and returns the other's. Throws
// InputError if that is malformed, or if the sites hold different models. `model` names this
// site's.
Handshake shake_hands(const Peer& peer, const Handshake& own, const std::string& model);

}  // namespace farspan

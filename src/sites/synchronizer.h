#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "parallel/zero/state_part.h"

namespace farspan {

// Keeps a site's copy of the model in step with those of other sites, which have data of their own.
// Every method is collective within the site, and may throw PeerLost.
class Synchronizer {
 public:
  virtual ~Synchronizer() = default;

  struct Entry {
    Progress progress;    // without a place in the data
    int64_t samples = 0;  // that this site has given to the run so far
  };
  // Brings `state`, which holds the model's first values, to where the run is.
  virtual Entry join(const std::vector<StatePart>& state) = 0;

  // This site's part of a step. `tokens` counts the supervised ones.
  virtual void begin_step(int64_t samples, int64_t tokens) = 0;

  struct Pooled {
    double norm = 0;  // not finite if the step is to be skipped for that
    bool supervised = false;
  };
  // After backward, with this rank's part of the site's mean loss. If there is a result, the
  // model's gradient is now that of all sites' samples.
  virtual std::optional<Pooled> pool_gradients(double loss) = 0;

  // After the update. Returns the step that the site is now at, which may be a later one.
  virtual int64_t end_step(int64_t step) = 0;
};

}  // namespace farspan

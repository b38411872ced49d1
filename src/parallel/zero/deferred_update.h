#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "parallel/zero/bucket.h"

namespace farspan {

// One step of an optimizer.
struct Update {
  Bucket::Preview preview;
  std::function<void()> apply;  // changes the masters, and clears the gradients
};

// Holds an update back until the all-gathers of Note [Split all-reduce] have ended.
//
// Note [Previews]: forward needs the new weights of the first bucket long before the gradient of
// the last has arrived. Updating bucket by bucket would leave a state that is part old and part
// new, which nobody could save or complete if another rank died. So such a bucket only gets a
// preview of its new weights. The update itself is applied to all buckets at once, when no other
// rank is needed for it any more.
class DeferredUpdate {
 public:
  void add(Bucket& bucket) { buckets_.push_back(&bucket); }

  // Applies the update at once if it can.
  void start(Update update);
  bool is_pending() const { return update_.has_value(); }
  // Returns when `bucket` has its new weights, or a preview of them.
  void prepare(Bucket& bucket);
  // Returns when the update has been applied.
  void finish();

 private:
  void finish_if_ready();

  std::vector<Bucket*> buckets_;
  std::optional<Update> update_;
};

}  // namespace farspan

#include "parallel/zero/deferred_update.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

namespace farspan {

void DeferredUpdate::start(Update update) {
  update_ = std::move(update);
  finish_if_ready();
}

void DeferredUpdate::prepare(Bucket& bucket) {
  if (!update_ || !bucket.policy().trainable) return;
  bucket.gradients().await();
  finish_if_ready();
  const c10::NoGradGuard no_grad;
  if (update_) bucket.preview(update_->preview);
}

void DeferredUpdate::finish() {
  if (!update_) return;
  const std::function<void()> apply = update_->apply;
  for (Bucket* bucket : buckets_) bucket->gradients().await();
  update_.reset();
  const c10::NoGradGuard no_grad;
  apply();
}

void DeferredUpdate::finish_if_ready() {
  const auto is_reducing = [](Bucket* bucket) { return bucket->gradients().are_reducing(); };
  if (std::ranges::none_of(buckets_, is_reducing)) finish();
}

}  // namespace farspan

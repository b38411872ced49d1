#include "comm/meter.h"

#include <fmt/format.h>

#include <string>
#include <utility>

namespace farspan {

void Meter::enter(std::string_view operation) {
  const int64_t now = step;
  activity->enter(now > 0 ? fmt::format("{} in step {}", operation, now) : std::string(operation));
}

void Tally::add(SquaredError sample) {
  const std::scoped_lock lock(mutex_);
  sums_.error += sample.error;
  sums_.signal += sample.signal;
}

SquaredError Tally::take() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(sums_, {});
}

}  // namespace farspan

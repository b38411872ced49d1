#include "device/timeline.h"

#include <fmt/format.h>

#include <algorithm>

namespace farspan::test_gpu {
namespace {

void advance(Clock& clock, const Clock& event) {
  for (int stream = 0; stream < kStreams; ++stream)
    clock[stream] = std::max(clock[stream], event[stream]);
}

}  // namespace

void Timeline::wait(c10::StreamId stream, const Clock& event) {
  advance(streams_[stream], event);
}

void Timeline::wait_on_host(const Clock& event) {
  advance(finished_, event);
}

bool Timeline::is_before(const Use& use, c10::StreamId stream) const {
  return use.time <= std::max(streams_[stream][use.stream], finished_[use.stream]);
}

std::vector<std::string> Timeline::use(History& history, Use next) {
  next.time = ++streams_[next.stream][next.stream];
  std::vector<std::string> races;
  for (const Use& earlier : history.uses) {
    const bool overlaps = earlier.begin < next.end && next.begin < earlier.end;
    if (overlaps && (earlier.writes || next.writes) && !is_before(earlier, next.stream)) {
      races.push_back(fmt::format("{} on stream {} does not wait for {} on stream {}",
                                  next.operation, next.stream, earlier.operation, earlier.stream));
    }
  }
  std::erase_if(history.uses, [&](const Use& earlier) {
    const bool is_covered = next.begin <= earlier.begin && earlier.end <= next.end;
    return is_covered && (next.writes || (!earlier.writes && earlier.stream == next.stream));
  });
  history.uses.push_back(std::move(next));
  return races;
}

std::vector<std::string> Timeline::free(const History& history) const {
  std::vector<std::string> races;
  for (const Use& use : history.uses) {
    const auto follows = [&](c10::StreamId stream) { return is_before(use, stream); };
    if (follows(history.owner) || std::ranges::any_of(history.recorded, follows)) continue;
    races.push_back(fmt::format("stream {} may reuse memory before {} on stream {} has run",
                                history.owner, use.operation, use.stream));
  }
  return races;
}

}  // namespace farspan::test_gpu

#pragma once

#include <c10/core/Stream.h>

#include <array>
#include <set>
#include <string>
#include <vector>

// The order of the work on one test GPU's streams, by vector clocks.
namespace farspan::test_gpu {

constexpr int kStreams = 33;  // as with CUDA: the default one, and a pool that is dealt in turn

// By stream: how much of its work is sure to have run.
using Clock = std::array<int64_t, kStreams>;

struct Use {
  int64_t begin;  // in bytes
  int64_t end;
  bool writes;
  std::string operation;
  c10::StreamId stream = 0;
  int64_t time = 0;
};

// What has been done with one allocation.
struct History {
  c10::StreamId owner = 0;  // the allocator reuses it on this stream as soon as it is freed
  std::set<c10::StreamId> recorded;  // unless it must first wait for these
  std::vector<Use> uses;
};

class Timeline {
 public:
  const Clock& now(c10::StreamId stream) const { return streams_[stream]; }
  void wait(c10::StreamId stream, const Clock& event);
  void wait_on_host(const Clock& event);

  // These return a description of each race.
  std::vector<std::string> use(History& history, Use next);
  std::vector<std::string> free(const History& history) const;

 private:
  bool is_before(const Use& use, c10::StreamId stream) const;

  std::array<Clock, kStreams> streams_{};
  Clock finished_{};
};

}  // namespace farspan::test_gpu

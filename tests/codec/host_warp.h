#pragma once

#include <array>
#include <barrier>
#include <thread>
#include <vector>

#include "ops/codec/warp.h"

// Runs the body of a CUDA kernel on the CPU, with one thread per lane.
namespace farspan::codec_test {

struct HostWarp {
  int lane;
  std::array<uint32_t, warp::kLanes>& registers;
  std::barrier<>& barrier;

  uint32_t shuffle_xor(uint32_t bits, int distance) const {
    registers[lane] = bits;
    barrier.arrive_and_wait();
    const uint32_t other = registers[lane ^ distance];
    barrier.arrive_and_wait();
    return other;
  }
};

// Calls body(warp, item) in each lane.
template <typename Body>
void on_each_item(int64_t items, const Body& body) {
  std::array<uint32_t, warp::kLanes> registers{};
  std::barrier<> barrier(warp::kLanes);
  std::vector<std::jthread> threads;
  threads.reserve(warp::kLanes);
  for (int lane = 0; lane < warp::kLanes; ++lane) {
    threads.emplace_back([&, lane] {
      HostWarp host_warp{lane, registers, barrier};
      for (int64_t item = 0; item < items; ++item) body(host_warp, item);
    });
  }
}

}  // namespace farspan::codec_test

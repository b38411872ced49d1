#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>

#include "base/file.h"

// The process's CPU tensors. ATen has one allocator per process, so only a command installs this
// one.
namespace farspan::tensor_memory {

// From now on tensors are counted, and large ones reuse pages instead of faulting in new ones.
void install();

// The smallest memory limit of this process's cgroup and of those above it, in version 1 or 2, if
// any has one. `root` is where /proc and /sys are found.
std::optional<int64_t> cgroup_memory_limit(const fs::path& root = "/");

// A GPU's memory, or as much of the host's as the process's cgroup allows.
int64_t capacity(c10::Device device);
// What no process holds at the moment.
int64_t free_bytes(c10::Device gpu);

// The bytes in live tensors. On a CPU, this and the peak are 0 until install() is called.
int64_t live_bytes(c10::Device device);
// The peak of live_bytes() since the last call.
int64_t take_peak_bytes(c10::Device device);

}  // namespace farspan::tensor_memory

#pragma once

#include <c10/core/Device.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "net/host.h"

namespace c10d {
class Backend;
}

namespace farspan {

// What the ranks of one group need to connect to each other.
struct BackendOptions {
  c10::intrusive_ptr<c10d::Store> store;  // used by no other group
  std::vector<int> world_ranks;
  int rank = 0;         // within the group
  Interface interface;  // of this host
  std::chrono::seconds timeout;
  std::optional<c10::Device> nccl_device;  // without one, the backend is for the CPU
};

// Makes the c10d backends that carry a site's bytes: Gloo and NCCL under Python, or MPI.
class BackendFactory {
 public:
  virtual ~BackendFactory() = default;
  virtual bool has_nccl() { return false; }
  // Text that is the same in all processes that use this GPU, whatever number each has for it. It
  // is empty if the factory cannot tell.
  virtual std::string identify_gpu(c10::Device /*device*/) { return ""; }
  virtual c10::intrusive_ptr<c10d::Backend> make_backend(const BackendOptions& options) = 0;
};

}  // namespace farspan

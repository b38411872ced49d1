#include "runtime/tensor_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "runtime/arena.h"

namespace farspan::tensor_memory {
namespace {

// malloc reuses smaller blocks well, and they would fragment the arena.
constexpr size_t kLargeBytes = size_t{32} << 10;

class Allocator final : public c10::Allocator {
 public:
  // Never destroyed: tensors may be freed while the process exits.
  static Allocator& instance() {
    static auto* const kInstance = new Allocator();
    return *kInstance;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes > 0 ? take(bytes) : nullptr;
    return {block, block, give_back, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return give_back; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  int64_t live() {
    const std::scoped_lock lock(mutex_);
    return live_;
  }
  int64_t take_peak() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(peak_, live_);
  }

 private:
  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    void* block = bytes >= kLargeBytes ? arena_.allocate(bytes) : nullptr;
    if (block == nullptr) {
      if (::posix_memalign(&block, Arena::kAlignment, bytes) != 0) {
        C10_THROW_ERROR(OutOfMemoryError, fmt::format("a tensor of {} does not fit beside {}",
                                                      show_bytes(bytes), show_bytes(live_)));
      }
      bytes = ::malloc_usable_size(block);
    }
    live_ += static_cast<int64_t>(bytes);
    peak_ = std::max(peak_, live_);
    return block;
  }

  static void give_back(void* block) {
    if (block == nullptr) return;
    Allocator& self = instance();
    const std::scoped_lock lock(self.mutex_);
    if (self.arena_.owns(block)) {
      self.live_ -= static_cast<int64_t>(self.arena_.release(block));
    } else {
      self.live_ -= static_cast<int64_t>(::malloc_usable_size(block));
      std::free(block);
    }
  }

  std::mutex mutex_;
  Arena arena_{static_cast<size_t>(capacity(c10::kCPU))};
  int64_t live_ = 0;
  int64_t peak_ = 0;
};

}  // namespace

void install() {
  c10::SetCPUAllocator(&Allocator::instance(), /*priority=*/1);
}

std::optional<int64_t> cgroup_memory_limit(const fs::path& root) {
  std::optional<int64_t> smallest;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);) {
    if (!controllers.empty() && controllers != "memory") continue;
    const char* file = controllers.empty() ? "memory.max" : "memory.limit_in_bytes";
    // A container may have its own group mounted as the top one, so the walk goes all the way up.
    for (fs::path group = path;; group = group.parent_path()) {
      int64_t limit = 0;  // "max", which means none, is not a number
      if (std::ifstream(root / "sys/fs/cgroup" / controllers / group.relative_path() / file) >>
          limit)
        smallest = std::min(limit, smallest.value_or(limit));
      if (!group.has_relative_path()) break;
    }
  }
  return smallest;
}

int64_t capacity(c10::Device device) {
  if (device.is_cpu()) {
    const int64_t physical = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
    return std::min(physical, cgroup_memory_limit().value_or(physical));
  }
  return static_cast<int64_t>(
      c10::getDeviceAllocator(device.type())->getMemoryInfo(device.index()).second);
}

int64_t free_bytes(c10::Device gpu) {
  return static_cast<int64_t>(
      c10::getDeviceAllocator(gpu.type())->getMemoryInfo(gpu.index()).first);
}

int64_t live_bytes(c10::Device device) {
  if (device.is_cpu()) return Allocator::instance().live();
  return c10::getDeviceAllocator(device.type())
      ->getDeviceStats(device.index())
      .allocated_bytes[0]
      .current;
}

int64_t take_peak_bytes(c10::Device device) {
  if (device.is_cpu()) return Allocator::instance().take_peak();
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device.type());
  const int64_t peak = allocator.getDeviceStats(device.index()).allocated_bytes[0].peak;
  allocator.resetPeakStats(device.index());
  return peak;
}

}  // namespace farspan::tensor_memory

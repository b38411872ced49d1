// The test GPU's memory, streams and events.
#include <ATen/ATen.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>

#include <mutex>
#include <utility>

#include "device/test_gpu.h"
#include "device/timeline.h"

namespace farspan::test_gpu {
namespace {

constexpr c10::DeviceIndex kDevices = 32;

struct State {
  std::mutex mutex;
  std::array<Timeline, kDevices> timelines;
  std::array<c10::StreamId, kDevices> last_from_pool{};
  std::map<const std::byte*, size_t> pinned;
  std::map<std::string, int64_t> counts;
  std::vector<std::string> races;
  Omission omission = Omission::kNothing;
};

// It is never destroyed, since tensors may outlive main().
State& shared_state() {
  static auto* const kState = new State();
  return *kState;
}

template <typename Body>
auto locked(const Body& body) {
  const std::scoped_lock lock(shared_state().mutex);
  return body(shared_state());
}

struct ThreadState {
  c10::DeviceIndex device = 0;
  std::array<c10::StreamId, kDevices> streams{};
};

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

// Tensors point to `address`, which faults on any access. Their values are in `bytes`.
struct Block {
  c10::DeviceIndex device;
  void* address;
  std::vector<uint8_t> bytes;
  History history;
};

void note_use(Block& block, Use use) {
  use.stream = this_thread().streams[block.device];
  locked([&](State& state) {
    std::ranges::move(state.timelines[block.device].use(block.history, std::move(use)),
                      std::back_inserter(state.races));
  });
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    const c10::Device device(kType, this_thread().device);
    if (size == 0) return {nullptr, device};
    // The bytes start as NaNs, which shows any that are read before they are written.
    auto* block = new Block{device.index(),
                            ::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                            std::vector<uint8_t>(size, 0xFF),
                            {.owner = current_stream(device).id()}};
    // The work that is queued on this stream may still use the memory for an earlier tensor.
    note_use(*block, {0, static_cast<int64_t>(size), true, "its allocation"});
    return {block->address, block, release, device};
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    locked([&](State& state) {
      if (state.omission != Omission::kRecordStream)
        static_cast<Block*>(pointer.get_context())->history.recorded.insert(stream.id());
    });
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*size*/) const override {
    TORCH_CHECK(false, "the test GPU cannot clone a storage");
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    return {};
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {}
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex /*device*/) override {
    return {80'000'000'000, 80'000'000'000};
  }

 private:
  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    ::munmap(block->address, block->bytes.size());
    locked([&](State& state) {
      std::ranges::move(state.timelines[block->device].free(block->history),
                        std::back_inserter(state.races));
    });
  }
};

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    auto* bytes = new std::byte[size];
    locked([&](State& state) { state.pinned[bytes] = size; });
    return {bytes, bytes, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  static void release(void* context) {
    const auto* bytes = static_cast<std::byte*>(context);
    locked([&](State& state) { state.pinned.erase(bytes); });
    delete[] bytes;
  }
};

struct Event {
  c10::DeviceIndex device;
  Clock clock;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, this_thread().device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) this_thread().device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*priority*/) const override {
    return locked([&](State& state) {
      c10::StreamId& last = state.last_from_pool[device.index()];
      last = last % (kStreams - 1) + 1;
      return c10::Stream(c10::Stream::UNSAFE, device, last);
    });
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(),
                       std::exchange(this_thread().streams[stream.device_index()], stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    locked([&](State& state) {
      ++state.counts[kSync];
      Timeline& timeline = state.timelines[stream.device_index()];
      timeline.wait_on_host(timeline.now(stream.id()));
    });
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer,
                             const c10::Stream& stream) const override {
    c10::getDeviceAllocator(kType)->recordStream(pointer, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag /*flag*/) const override {
    destroyEvent(*event, device);
    *event = locked([&](State& state) {
      return new Event{stream.device_index(),
                       state.timelines[stream.device_index()].now(stream.id())};
    });
  }
  void block(void* event, const c10::Stream& stream) const override {
    const auto& [device, clock] = *static_cast<Event*>(event);
    TORCH_CHECK(device == stream.device_index(), "a stream waits for another device's event");
    locked([&](State& state) {
      if (state.omission !=
          (stream.id() == 0 ? Omission::kWaitsOfCompute : Omission::kWaitsOfWorkers))
        state.timelines[device].wait(stream.id(), clock);
    });
  }
  void synchronizeEvent(void* event) const override {
    const auto& [device, clock] = *static_cast<Event*>(event);
    locked([&](State& state) {
      ++state.counts[kEventSync];
      state.timelines[device].wait_on_host(clock);
    });
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const kPinned = new PinnedAllocator();
    return kPinned;
  }
};

}  // namespace

void install_runtime() {
  c10::register_privateuse1_backend("testgpu");
  static const c10::impl::DeviceGuardImplRegistrar kRegistrar(kType, new Guard());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  c10::SetAllocator(kType, &allocator());
}

c10::Allocator& allocator() {
  static auto* const kAllocator = new Allocator();
  return *kAllocator;
}

bool is_pinned(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  return locked([&](State& state) {
    const auto after = state.pinned.upper_bound(byte);
    return after != state.pinned.begin() &&
           byte < std::prev(after)->first + std::prev(after)->second;
  });
}

c10::Stream current_stream(c10::Device device) {
  const c10::DeviceIndex index = device.has_index() ? device.index() : this_thread().device;
  return c10::Stream(c10::Stream::UNSAFE, {kType, index}, this_thread().streams[index]);
}

at::Tensor host_view(const at::Tensor& tensor, bool writes, const std::string& operation) {
  TORCH_CHECK(tensor.device().type() == kType, operation, " needs a tensor on the GPU");
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  const int64_t begin = tensor.storage_offset() * tensor.element_size();
  int64_t end = begin + tensor.element_size();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    end += (tensor.size(dim) - 1) * tensor.stride(dim) * tensor.element_size();
  auto* block = static_cast<Block*>(tensor.storage().data_ptr().get_context());
  TORCH_CHECK(block != nullptr && end <= std::ssize(block->bytes), operation, " uses freed memory");
  note_use(*block, {begin, end, writes, operation});
  return at::from_blob(block->bytes.data() + begin, tensor.sizes(), tensor.strides(),
                       tensor.scalar_type());
}

void count(const std::string& operation) {
  locked([&](State& state) { ++state.counts[operation]; });
}

void omit(Omission omission) {
  locked([&](State& state) { state.omission = omission; });
}

std::vector<std::string> take_races() {
  return locked([](State& state) { return std::exchange(state.races, {}); });
}

std::map<std::string, int64_t> take_counts() {
  return locked([](State& state) { return std::exchange(state.counts, {}); });
}

}  // namespace farspan::test_gpu

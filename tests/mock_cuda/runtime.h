// What torch needs to know a device: memory, streams, events and hooks. There is one, cuda:0.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

// Python reads and sets these by name, through ctypes.
extern "C" {
std::atomic<int64_t> mock_sync_debug_mode{0};  // 0 allows a wait, 1 warns, 2 raises
std::atomic<int64_t> mock_lagging{0};
std::atomic<int64_t> mock_lacks_float64{0};
std::atomic<int64_t> mock_allocated{0};
std::atomic<int64_t> mock_peak_allocated{0};
c10::GeneratorImpl* mock_generator = nullptr;
}

namespace mock {

const c10::Device kDevice(c10::kCUDA, 0);
constexpr int kPoison = 0xFF;  // NaN in every floating type, and -1 in every signed integer

// Never destroyed: tensors may outlive this library's static objects.
struct State {
  std::mutex mutex;
  std::map<const char*, size_t> pinned;                     // the size of each range, by its start
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;    // destination and value, not yet done
  std::map<std::string, int64_t> operations;                // how often each has run
  std::atomic<int64_t> catch_ups{0};
};
State& state = *new State;

// Finishes the queued copies, and with them every event recorded so far.
void catch_up() {
  decltype(state.copies) copies;
  {
    std::lock_guard lock(state.mutex);
    copies.swap(state.copies);
  }
  for (auto& [destination, value] : copies) {
    std::memcpy(destination.data_ptr(), value.data_ptr(), value.nbytes());
  }
  state.catch_ups++;
}

// The host waits for the device, if the sync debug mode allows it.
void wait(const std::string& cause) {
  TORCH_CHECK(mock_sync_debug_mode != 2, "called a synchronizing CUDA operation: ", cause);
  if (mock_sync_debug_mode == 1) {
    TORCH_WARN("called a synchronizing CUDA operation: ", cause);
  }
  catch_up();
}

void pin(const void* start, size_t size) {
  std::lock_guard lock(state.mutex);
  state.pinned[static_cast<const char*>(start)] = size;
}

bool unpin(const void* start) {
  std::lock_guard lock(state.mutex);
  return state.pinned.erase(static_cast<const char*>(start));
}

bool is_pinned(const void* address) {
  auto byte = static_cast<const char*>(address);
  std::lock_guard lock(state.mutex);
  auto range = state.pinned.upper_bound(byte);
  if (range == state.pinned.begin()) {
    return false;
  }
  --range;
  return byte < range->first + range->second;
}

// Gives poisoned memory: the device's own, or pinned memory of the host.
struct Allocator : c10::Allocator {
  struct Block {
    void* data;
    size_t size;
    bool on_device;
  };
  const bool on_device;

  explicit Allocator(bool on_device) : on_device(on_device) {}

  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    if (size) {
      std::memset(data, kPoison, size);
    }
    if (on_device) {
      mock_peak_allocated = std::max<int64_t>(mock_peak_allocated, mock_allocated += size);
    } else {
      pin(data, size);
    }
    return {data, new Block{data, size, on_device}, release, on_device ? kDevice : c10::kCPU};
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    if (block->on_device) {
      mock_allocated -= block->size;
    } else {
      unpin(block->data);
    }
    c10::free_cpu(block->data);
  }

  void copy_data(void* destination, const void* source, size_t size) const override {
    default_copy_data(destination, source, size);
  }
};
Allocator* const device_allocator = new Allocator(true);
Allocator* const pinned_allocator = new Allocator(false);

// Streams are only names. An event is the number of catch-ups after which it is done.
struct Guard : c10::impl::DeviceGuardImplInterface {
  static inline thread_local c10::StreamId current = 0;
  static inline std::atomic<c10::StreamId> streams{0};

  static c10::Stream named(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return kDevice;
  }

  c10::Stream getStream(c10::Device) const override { return named(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return named(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return named(++streams); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return named(++streams); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return named(std::exchange(current, stream.id()));
  }
  bool queryStream(const c10::Stream&) const override { return !mock_lagging; }
  void synchronizeStream(const c10::Stream&) const override { wait("Stream.synchronize"); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait("synchronize"); }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(state.catch_ups + 1);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override {
    return !mock_lagging || reinterpret_cast<int64_t>(event) <= state.catch_ups;
  }
  void synchronizeEvent(void*) const override { wait("Event.synchronize"); }
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::DeviceIndex current_device() const override { return 0; }
  int getNumGPUs() const override { return 1; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Device getDeviceFromPtr(void*) const override { return kDevice; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator; }
};

}  // namespace mock

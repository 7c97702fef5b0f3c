#include "simulator/torch/devices.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>

#include "simulator/core/capture.h"
#include "simulator/core/memory.h"
#include "simulator/torch/generator.h"

namespace ampguard::simulator {
namespace {

c10::Stream for_libtorch(Stream stream) {
  return c10::Stream(c10::Stream::UNSAFE, cuda_device(stream.device), stream.index);
}

struct Event {
  Clock clock = {};
  std::optional<uint64_t> asked_at = std::nullopt;
  uint64_t capture = 0;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  // The devices count even while switched off, because autograd starts its threads once, at the first backward pass.
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }

  c10::Device getDevice() const override { return cuda_device(current_device()); }
  void setDevice(c10::Device device) const override { set_current_device(index_of(device)); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return for_libtorch(current_stream(index_of(device))); }
  c10::Stream getDefaultStream(c10::Device device) const override { return for_libtorch({index_of(device), 0}); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return for_libtorch(stream_from_pool(index_of(device)));
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStreamFromGlobalPool(device, false);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    set_current_stream(stream_of(stream));
    return before;
  }
  bool queryStream(const c10::Stream& stream) const override {
    thread_local std::optional<uint64_t> asked_at;
    const bool done = poll(end_of(stream_of(stream)), asked_at, "polling a stream");
    if (done) asked_at.reset();
    return done;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    make_host_wait(end_of(stream_of(stream)), "synchronizing a stream");
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    make_host_wait(end_of_device(index_of(cuda_device(device))), "synchronizing a device");
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    record_stream(memory.get(), stream_of(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "an event of cuda:", +device, " is recorded on ",
                name_of(stream_of(stream)));
    throw_if_device_failed(/*having_waited=*/false);
    if (*event == nullptr) *event = new Event;
    const uint64_t capture = capture_on(stream_of(stream));
    *static_cast<Event*>(*event) = {.clock = capture != 0 ? Clock() : end_of(stream_of(stream)), .capture = capture};
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    const Event& recorded = *static_cast<Event*>(event);
    // CUDA would let another stream join the capture, which is not simulated.
    if (recorded.capture != capture_on(stream_of(stream)))
      end_capture_in_error("an event that crosses a capture's edge");
    make_stream_wait(stream_of(stream), recorded.clock);
  }
  bool queryEvent(void* event) const override {
    auto* recorded = static_cast<Event*>(event);
    return recorded == nullptr || poll(recorded->clock, recorded->asked_at, "polling an event");
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) make_host_wait(static_cast<Event*>(event)->clock, "synchronizing an event");
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

void report_to_profiler(void* memory, int64_t sign) {
  if (const std::optional<Allocation> found = allocation_at(memory)) {
    c10::reportMemoryUsageToProfiler(memory, sign * static_cast<int64_t>(found->bytes), 0, 0,
                                     cuda_device(*found->device));
  }
}

class DeviceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = allocate_on(current_stream(current_device()), bytes);
    report_to_profiler(memory, 1);
    const auto deleter = [](void* freed) {
      report_to_profiler(freed, -1);
      release(freed);
    };
    return {memory, memory, deleter, cuda_device(current_device())};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    const Work work = queue(current_stream(current_device()), "a copy of a storage");
    const void* source = touch(work, from, Use::kRead);
    std::memcpy(touch(work, to, Use::kWrite), source, bytes);
  }
};

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = allocate_pinned(bytes);
    return {memory, memory, release_pinned, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

class Hooks final : public at::CUDAHooksInterface {
 public:
  void init() const override {}
  bool isBuilt() const override { return is_on(); }
  bool isAvailable() const override { return is_on(); }
  bool hasCUDA() const override { return is_on(); }
  int getNumGPUs() const override { return is_on() ? kDevices : 0; }
  c10::DeviceIndex deviceCount() const override { return static_cast<c10::DeviceIndex>(getNumGPUs()); }
  c10::DeviceIndex current_device() const override { return getCurrentDevice(); }
  c10::DeviceIndex getCurrentDevice() const override { return cuda_device(simulator::current_device()).index(); }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  void deviceSynchronize(c10::DeviceIndex device) const override { Guard().synchronizeDevice(device); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(index_of(cuda_device(device)));
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(index_of(cuda_device(device)));
  }

  at::Allocator* getCUDADeviceAllocator() const override { return &device_allocator(); }
  at::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const pinned = new PinnedAllocator;
    return pinned;
  }
  bool isPinnedPtr(const void* address) const override {
    const std::optional<Allocation> found = allocation_at(address);
    return found && !found->device;
  }

  // Claiming cuDNN makes LibTorch hand RNNs to cudnn_rnn.cc. With no version, it keeps BatchNorm on its own kernels.
  bool compiledWithCuDNN() const override { return is_on(); }
  bool supportsBFloat16RNNWithCuDNN() const override { return true; }
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};

}  // namespace

c10::Allocator& device_allocator() {
  static auto* const only = new DeviceAllocator;
  return *only;
}

void register_devices() {
  at::CUDAHooksRegistry()->Register("CUDAHooks", [](at::CUDAHooksArgs /*none*/) { return std::make_unique<Hooks>(); });
  static const c10::impl::DeviceGuardImplRegistrar guard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &device_allocator());
}

}  // namespace ampguard::simulator

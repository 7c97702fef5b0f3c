#include "simulator/cuda/runtime.h"

#include <cstdio>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>

#include "simulator/core/arena.h"
#include "simulator/core/capture.h"
#include "simulator/core/memory.h"

struct CUstream_st {};    // NOLINT(readability-identifier-naming)
struct CUuserObject_st {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<void> held;
};

namespace ampguard::simulator {
namespace {

std::array<CUstream_st, std::tuple_size_v<Clock>> handles;
thread_local std::string last_error;

cudaError_t status_of(const std::function<void()>& call) {
  try {
    if (!is_on()) throw std::runtime_error("the simulated devices are switched off");
    call();
    return cudaSuccess;
  } catch (const std::exception& error) {
    last_error = error.what();
    return cudaErrorUnknown;
  }
}

// Page faults show what a kernel does in device memory, but nothing would show that it followed a host pointer.
void check_pointers(const kernels::Step& step, int device) {
  for (const void* table : std::initializer_list<const void*>{
           step.tensors, step.chunks, step.groups, step.partials, step.progress, step.coefficients, step.decision,
           step.latest, step.scale, step.pending, step.earlier, step.shard_decisions}) {
    check_on_device("a kernel's table", table, 0, device);
  }
  for (const auto& slot : std::span(static_cast<const kernels::TensorSlot*>(behind(step.tensors)), step.tensor_count)) {
    for (const void* array : {slot.master, slot.first_moment, slot.second_moment, slot.max_second_moment}) {
      check_on_device("a kernel's state", array, slot.size * (slot.is_compact != 0 ? 2 : 4), device);
    }
    check_on_device("a kernel's fp32 array", slot.average, slot.size * sizeof(float), device);
    check_on_device("a kernel's direction", slot.direction, slot.size * 2, device);
    const size_t gradient_width = slot.gradient_type == kernels::DType::kFloat32 ? 4 : 2;
    check_on_device("a kernel's gradient", slot.gradient, slot.size * gradient_width, device);
    check_on_device("a kernel's narrow weight", slot.narrow, slot.size * 2, device);
    check_on_device("a kernel's overflows", slot.found_inf, slot.found_inf_count * sizeof(kernels::FoundInf), device);
  }
}

void check_pointers(const kernels::Unscale& unscale, int device) {
  for (const void* table :
       std::initializer_list<const void*>{unscale.slots, unscale.chunks, unscale.scale, unscale.loss}) {
    check_on_device("a kernel's table", table, 0, device);
  }
  for (const auto& slot :
       std::span(static_cast<const kernels::UnscaleSlot*>(behind(unscale.slots)), unscale.slot_count)) {
    const size_t width = slot.gradient_type == kernels::DType::kFloat32 ? 4 : 2;
    const int64_t chunks = (slot.size + kernels::kChunkSize - 1) / kernels::kChunkSize;
    check_on_device("a kernel's gradient", slot.gradient, slot.size * width, device);
    check_on_device("a kernel's fp32 array", slot.sum, slot.size * sizeof(float), device);
    check_on_device("a kernel's overflows", slot.found_inf, chunks * sizeof(kernels::FoundInf), device);
  }
}

void check_pointers(const kernels::Apply& apply, int device) {
  for (const void* table : std::initializer_list<const void*>{apply.ops, apply.chunks, apply.device_factor}) {
    check_on_device("a kernel's table", table, 0, device);
  }
  for (const auto& op : std::span(static_cast<const kernels::ApplyOp*>(behind(apply.ops)), apply.op_count)) {
    if (op.size == 0) continue;
    const auto reach = [&](const kernels::Layout& layout) { return kernels::offset_of(layout, op.size - 1) + 1; };
    check_on_device("a multi-tensor apply's source", op.from, reach(op.from_layout) * bytes_of_source(op), device);
    check_on_device("a multi-tensor apply's destination", op.to, reach(op.to_layout) * bytes_of_result(op), device);
  }
}

void check_pointers(const kernels::Reduce& reduce, int device) {
  for (const void* table : std::initializer_list<const void*>{reduce.reductions, reduce.chunks, reduce.results}) {
    check_on_device("a kernel's table", table, 0, device);
  }
  for (const auto& reduction :
       std::span(static_cast<const kernels::Reduction*>(behind(reduce.reductions)), reduce.reduction_count)) {
    for (const void* words : {reduction.words, reduction.others})
      check_on_device("a multi-tensor reduce's tensor", words, reduction.size * reduction.word_bytes, device);
  }
}

template <class Argument>
cudaError_t launch_checked(Stream stream, const char* name, const Argument& argument,
                           const std::function<void()>& kernel) {
  return status_of([&] {
    if (stream.device != current_device()) {
      throw std::runtime_error("a kernel is launched on " + name_of(stream) +
                               " while cuda:" + std::to_string(current_device()) + " is current");
    }
    const auto run = [argument, kernel](const Work& work) {
      check_pointers(argument, work.stream.device);
      run_as_kernel(work, kernel);
    };
    const Work work = queue(stream, name);
    capture_on(stream) != 0 ? replay_with(run) : run(work);
  });
}

}  // namespace

cudaStream_t handle_of(Stream stream) { return stream.index == 0 ? nullptr : &handles.at(stream.number()); }

Stream stream_of(cudaStream_t handle) {
  return handle == nullptr ? Stream{current_device(), 0} : Stream::numbered(static_cast<int>(handle - handles.data()));
}

void check_on_device(const char* what, const void* address, size_t bytes, int device) {
  if (address == nullptr) return;
  const auto refuse = [&](const std::string& why) {
    throw std::runtime_error(std::string(what) + " has to be on cuda:" + std::to_string(device) + ", but " + why);
  };
  const std::optional<Allocation> found = allocation_at(address);
  if (!found || !found->device) refuse(!found && is_in_arena(address) ? "has been freed" : "is in host memory");
  if (found->device != device) refuse("is on cuda:" + std::to_string(*found->device));
  if (static_cast<const char*>(address) + bytes > found->begin + found->bytes) refuse("runs past its allocation");
}

cudaError_t launch(cudaStream_t stream, const kernels::Step& step, const std::function<void()>& kernel) {
  return launch_checked(stream_of(stream), "a kernel of the step", step, kernel);
}

cudaError_t launch(cudaStream_t stream, const kernels::Unscale& unscale, const std::function<void()>& kernel) {
  return launch_checked(stream_of(stream), "an unscale kernel", unscale, kernel);
}

cudaError_t launch(cudaStream_t stream, const kernels::Apply& apply, const std::function<void()>& kernel) {
  return launch_checked(stream_of(stream), "the apply kernel", apply, kernel);
}

cudaError_t launch(cudaStream_t stream, const kernels::Reduce& reduce, const std::function<void()>& kernel) {
  return launch_checked(stream_of(stream), "the reduce kernel", reduce, kernel);
}

}  // namespace ampguard::simulator

using namespace ampguard::simulator;

const char* cudaGetErrorString(cudaError_t /*error*/) { return last_error.c_str(); }

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return status_of([&] { *count = kDevices; });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  return status_of([&] { properties->name = "simulated device, not a GPU"; });
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  return status_of([&] { std::snprintf(text, length, "simulated:%d", device); });
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return status_of([&] {
    make_host_wait(end_of_device(current_device()), "cudaMalloc");
    *memory = allocate_on({current_device(), 0}, bytes);
  });
}

cudaError_t cudaFree(void* memory) {
  return status_of([&] {
    make_host_wait(end_of_device(current_device()), "cudaFree");
    if (memory != nullptr && !is_in_arena(memory)) throw std::runtime_error("invalid argument");
    release(memory);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  return status_of([&] {
    const Work work = queue(stream_of(stream), "cudaMemcpyAsync");
    const void* source = touch(work, from, Use::kRead);
    std::memcpy(touch(work, to, Use::kWrite), source, bytes);
    if (!is_in_arena(to) || !is_in_arena(from)) count_wait("cudaMemcpyAsync with pageable memory");
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return status_of([&] { make_host_wait(end_of(stream_of(stream)), "cudaStreamSynchronize"); });
}

// NOLINTNEXTLINE(google-runtime-int)
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* /*graph*/) {
  return status_of([&] {
    const uint64_t number = capture_on(stream_of(stream));
    if (id != nullptr) *id = number;
    *status = number != 0 ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t destroy, unsigned /*references*/,
                                 unsigned /*flags*/) {
  *object = new CUuserObject_st{.held = {pointer, destroy}};
  return cudaSuccess;
}

// The graph argument is not needed, because there is at most one capture.
cudaError_t cudaGraphRetainUserObject(cudaGraph_t /*graph*/, cudaUserObject_t object, unsigned /*references*/,
                                      unsigned /*flags*/) {
  return status_of([&] { hold_in_graph(std::unique_ptr<CUuserObject_st>(object)); });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  *mode = exchange_relaxed_mode(*mode == cudaStreamCaptureModeRelaxed) ? cudaStreamCaptureModeRelaxed
                                                                       : cudaStreamCaptureModeGlobal;
  return cudaSuccess;
}

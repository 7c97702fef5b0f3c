// A place where the three phases of a step can run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/apply.h"
#include "kernels/reduce.h"
#include "kernels/step.h"
#include "kernels/unscale.h"

namespace ampguard::kernels {

struct Context {
  // For CUDA: a cudaStream_t of the calling thread's current device.
  void* stream = nullptr;
  // For the CPU: runs its argument once on each thread of the caller's pool. Empty for the calling thread alone.
  std::function<void(const std::function<void()>&)> on_each_thread = nullptr;
};

// Since the process began. The CPU back end launches nothing and never waits.
struct Counters {
  int64_t measure_launches = 0;
  int64_t decide_launches = 0;
  int64_t commit_launches = 0;
  int64_t waits = 0;
};

// Each phase is deterministic: the same inputs give the same bits on the same back end and hardware, whatever
// the number or the order of threads. Errors are thrown as std::runtime_error.
class Backend {
 public:
  virtual ~Backend() = default;

  // These queue work on the context's stream and return.
  virtual void measure(const Step& step, const Context& context) = 0;
  virtual void decide(const Step& step, const Context& context) = 0;
  virtual void commit(const Step& step, const Context& context) = 0;
  virtual void unscale(const Unscale& unscale, const Context& context) = 0;
  virtual void apply(const Apply& apply, const Context& context) = 0;
  virtual void reduce(const Reduce& reduce, const Context& context) = 0;

  // A number for the CUDA graph that is being captured on the stream, or 0.
  virtual uint64_t capture_on(const Context& /*context*/) { return 0; }
  // That graph holds `token` until it is destroyed, and lets go of it on a thread that must not call CUDA.
  virtual void give_to_capture(const std::shared_ptr<void>& /*token*/, const Context& /*context*/) {}
  // Lets `work` allocate, and wait for other streams, while a graph is being captured.
  virtual void beside_capture(const std::function<void()>& work) { work(); }

  // Uninitialised, and aligned to at least 16 bytes.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* memory) = 0;
  // These wait for the stream.
  virtual void upload(void* destination, const void* source, size_t bytes, const Context& context) = 0;
  virtual void download(void* destination, const void* source, size_t bytes, const Context& context) = 0;

  virtual Counters counters() const = 0;
};

Backend& cpu_backend();

// Null in a build without CUDA.
Backend* cuda_backend();

// Why no CUDA kernel can run in this process, or empty if they can.
std::string cuda_obstacle();
inline constexpr const char* kBuiltWithoutCuda = "built without CUDA (Bazel: --config=cuda; CMake: -DAMPGUARD_CUDA=ON)";

// For the record of a run. Whatever is absent is empty.
struct CudaEnvironment {
  std::string runtime_version;
  std::string driver_version;  // the newest CUDA that the driver supports
  std::vector<std::string> gpus;
};

CudaEnvironment cuda_environment();

}  // namespace ampguard::kernels

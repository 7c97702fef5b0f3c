// A Backend runs the kernels: on the CPU, on a GPU, or in the emulator.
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
  // The CUDA back end queues its work on this cudaStream_t, which belongs to the calling thread's current device.
  void* stream = nullptr;
  // The CPU back end calls this to run a function once on each thread of the caller's pool. If it is empty, the calling
  // thread does all the work.
  std::function<void(const std::function<void()>&)> on_each_thread = nullptr;
};

// The counters run from the start of the process. The CPU back end launches nothing and never waits.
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

  // The kernels queue their work on the context's stream and return.
  virtual void measure(const Step& step, const Context& context) = 0;
  virtual void decide(const Step& step, const Context& context) = 0;
  // This writes the directions of Muon's slots from a decision that has changed nothing, and changes nothing else.
  virtual void direct(const Step& step, const Context& context) = 0;
  virtual void commit(const Step& step, const Context& context) = 0;
  virtual void unscale(const Unscale& unscale, const Context& context) = 0;
  virtual void apply(const Apply& apply, const Context& context) = 0;
  virtual void reduce(const Reduce& reduce, const Context& context) = 0;

  // Returns a number for the CUDA graph that is being captured on the stream, or 0 if there is none.
  virtual uint64_t capture_on(const Context& /*context*/) { return 0; }
  // The graph that is being captured holds `token` until it is destroyed, and then releases the token on a thread that
  // must not call CUDA.
  virtual void give_to_capture(const std::shared_ptr<void>& /*token*/, const Context& /*context*/) {}
  // Lets `work` allocate, and wait for other streams, while a graph is being captured.
  virtual void beside_capture(const std::function<void()>& work) { work(); }

  // New memory is uninitialised, and aligned to at least 16 bytes.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* memory) = 0;
  // Both copies wait for the stream.
  virtual void upload(void* destination, const void* source, size_t bytes, const Context& context) = 0;
  virtual void download(void* destination, const void* source, size_t bytes, const Context& context) = 0;

  virtual Counters counters() const = 0;
};

Backend& cpu_backend();

// Returns null in a build without CUDA.
Backend* cuda_backend();

// Says why no CUDA kernel can run in this process, or returns "" if they can.
std::string cuda_obstacle();
inline constexpr const char* kBuiltWithoutCuda = "built without CUDA (Bazel: --config=cuda; CMake: -DAMPGUARD_CUDA=ON)";

// A result record names these versions and GPUs. A field is empty if the machine lacks what it names.
struct CudaEnvironment {
  std::string runtime_version;
  std::string driver_version;  // This is the newest CUDA that the driver supports.
  std::vector<std::string> gpus;
};

CudaEnvironment cuda_environment();

}  // namespace ampguard::kernels

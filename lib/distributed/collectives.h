// Collectives is the interface of a communication engine. engines/ has the engines for MPI and NCCL.
//
//   torch::Tensor correct = torch::tensor({right_answers}, ranks->device());
//   ranks->collectives().all_reduce(correct).wait();
//
// Every rank makes the same calls in the same order, with tensors that are contiguous and of the same size and type.
// A call that has not completed within the timeout ends every rank: an engine cannot take one back.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

namespace ampguard {

using Seconds = std::chrono::duration<double>;

// Pending is a collective that is under way. Its tensors must be left alone until it has been waited for.
class [[nodiscard]] Pending {
 public:
  explicit Pending(std::function<void()> finish, std::function<void()> finish_on_stream = nullptr)
      : finish_(std::move(finish)), finish_on_stream_(std::move(finish_on_stream)) {}
  Pending(Pending&& other) noexcept
      : finish_(std::exchange(other.finish_, nullptr)),
        finish_on_stream_(std::exchange(other.finish_on_stream_, nullptr)) {}
  Pending& operator=(Pending&&) = delete;
  ~Pending() { wait(); }

  void wait() {
    finish_on_stream_ = nullptr;
    if (finish_) std::exchange(finish_, nullptr)();
  }
  // This wait is enough for work that is queued on the current CUDA stream later. With NCCL the host does not wait.
  void wait_on_stream() {
    if (finish_on_stream_) finish_ = std::move(finish_on_stream_);
    wait();
  }

 private:
  std::function<void()> finish_;
  std::function<void()> finish_on_stream_;
};

// Traffic counts what one rank has handed to an engine so far. A gather or a scatter counts with its whole tensor.
struct Traffic {
  int64_t calls = 0;
  int64_t bytes = 0;
};

class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual std::string engine() const = 0;

  // The reductions sum Float, Double or Long tensors. A `whole` is each rank's `part`, one after another.
  Pending all_reduce(const at::Tensor& tensor);
  Pending reduce_scatter(const at::Tensor& part, const at::Tensor& whole);
  // An all-gather and a broadcast take any type.
  Pending all_gather(const at::Tensor& whole, const at::Tensor& part);
  Pending broadcast(const at::Tensor& tensor, int root);

  // make_progress() lets an engine that has no thread of its own advance its collectives. It does not wait.
  virtual void make_progress() {}
  virtual void set_timeout(Seconds timeout) = 0;
  // end_job() prints `why` and ends every rank's process. It must not return.
  virtual void end_job(const std::string& why) = 0;

  const Traffic& traffic() const { return traffic_; }

 protected:
  enum class Kind : uint8_t { kAllReduce, kReduceScatter, kAllGather, kBroadcast };

  // `input` and `output` are one tensor for an all-reduce and a broadcast. They have been checked, and are not empty.
  virtual Pending start(Kind kind, const at::Tensor& output, const at::Tensor& input, int root) = 0;
  static const char* name_of(Kind kind);

 private:
  Pending checked_start(Kind kind, const at::Tensor& output, const at::Tensor& input, int root);

  Traffic traffic_;
};

}  // namespace ampguard

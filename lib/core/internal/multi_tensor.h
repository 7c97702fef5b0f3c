// Operations on many tensors that take one kernel launch for each GPU, where a loop would take one for each tensor.
//
//   MultiTensorApply multi_apply;
//   for (const at::Tensor& buffer : buffers) copies.push_back(multi_apply.clone(buffer));
//   multi_apply.launch();  // The copies have their values only after this call.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "ampguard/core/types.h"
#include "kernels/apply.h"
#include "kernels/reduce.h"

namespace ampguard::internal {

// MultiTensorApply queues elementwise operations until launch(). An operation that the kernel cannot do runs at once
// through ATen: one on the CPU, on a sparse tensor, on more than three axes that cannot be merged, or during a capture.
class MultiTensorApply {
 public:
  explicit MultiTensorApply(double factor = 1) : factor_(factor) {}
  // This factor is an fp32 scalar on the tensors' device. add() and write_rows() do not support it.
  explicit MultiTensorApply(at::Tensor factor) : device_factor_(std::move(factor)) {}

  at::Tensor clone(const at::Tensor& from);
  // copy() has the effect of overwrite_buffer().
  void copy(const at::Tensor& to, const at::Tensor& from);
  // product() returns `from` times the factor, in fp32 or wider.
  at::Tensor product(const at::Tensor& from);
  // multiply() works in place on a tensor that is fp32 or wider.
  void multiply(const at::Tensor& tensor);
  // add() adds `from` times the factor to `sum`, and returns `sum`.
  at::Tensor add(const at::Tensor& sum, const at::Tensor& from);

  // write_rows() flattens `from`, drops its first `skipped` elements, and writes the rest into the matrix `rows` in
  // row-major order until either ends. read_rows() is the reverse, and fills all of `to`.
  void write_rows(kernels::ApplyKind kind, const at::Tensor& rows, const at::Tensor& from, int64_t skipped = 0);
  void read_rows(const at::Tensor& to, const at::Tensor& rows);

  void launch();

 private:
  struct Queue {
    bool is_captured = false;
    std::vector<kernels::ApplyOp> ops = {};
  };

  bool kernel_supports(const at::Tensor& tensor);
  // enqueue() returns false, and does nothing, if the kernel cannot do the operation.
  bool enqueue(kernels::ApplyKind kind, const at::Tensor& to, const at::Tensor& from, int64_t skipped = 0);

  double factor_ = 1;
  at::Tensor device_factor_;
  std::map<at::DeviceIndex, Queue> queues_;
  Tensors in_use_;  // The operands are kept alive so that no result is given the memory of a source.
};

// MultiTensorReduce computes one number for each call before launch(), without waiting for the device. The number is 0
// for an undefined tensor.
class MultiTensorReduce {
 public:
  explicit MultiTensorReduce(at::Device device) : device_(device) {}

  // A checksum of the bits ignores the order of the elements, and a hash depends on their order in memory.
  void checksum(const at::Tensor& tensor) { enqueue(kernels::ReductionKind::kChecksum, tensor); }
  void hash(const at::Tensor& tensor) { enqueue(kernels::ReductionKind::kHash, tensor); }
  // The number is 0 only if all bits are the same. The tensors must have one type and shape.
  void differences(const at::Tensor& a, const at::Tensor& b) { enqueue(kernels::ReductionKind::kDifferences, a, b); }
  // The number is 0 only if all values are finite. A sparse tensor is not coalesced first.
  void non_finite(const at::Tensor& tensor);

  // launch() returns the numbers in the order of the calls, as int64 on the device.
  at::Tensor launch();

 private:
  void enqueue(kernels::ReductionKind kind, const at::Tensor& tensor, const at::Tensor& other = {});

  at::Device device_;
  std::vector<kernels::Reduction> reductions_;
  std::vector<uint64_t> results_;  // The results for CPU tensors are filled in at once.
  Tensors in_use_;
};

// flatten_tensors() lays dense tensors end to end. A tensor of another type or device takes a launch of its own.
at::Tensor flatten_tensors(const Tensors& tensors, const at::TensorOptions& options);
// unflatten_into() is the reverse. It leaves the version counters of `tensors` as they are.
void unflatten_into(const at::Tensor& flat, const Tensors& tensors);

// `update` writes its target element by element, and may read both arguments. On a GPU it is given many pairs flattened
// into one, so the number of calls follows the bytes and not the tensors. A pair is dense, and of one shape and device.
void update_coalesced(const std::vector<std::pair<at::Tensor, at::Tensor>>& pairs,
                      const std::function<void(const at::Tensor& target, const at::Tensor& source)>& update);

}  // namespace ampguard::internal

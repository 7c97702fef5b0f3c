// One number about each of many tensors, in one launch and with no wait.
//
//   MultiTensorReduce multi_reduce(device);
//   for (const at::Tensor& weight : weights) multi_reduce.checksum(weight);
//   const at::Tensor checksums = multi_reduce.launch();
#pragma once

#include <vector>

#include "ampguard/core/types.h"
#include "kernels/reduce.h"

namespace ampguard::internal {

class MultiTensorReduce {
 public:
  explicit MultiTensorReduce(at::Device device) : device_(device) {}

  // Each of these asks for one number. It is 0 for an undefined tensor.
  void checksum(const at::Tensor& tensor);  // of its bits, in any order
  void hash(const at::Tensor& tensor);      // of its bits, in their order in memory
  // 0 only if all bits are the same. Both have one type and shape.
  void differences(const at::Tensor& tensor, const at::Tensor& other);
  // 0 only if all values are finite. Those that a sparse tensor has for one place are not added up first.
  void non_finite(const at::Tensor& tensor);

  // The numbers in that order, as int64 on the device.
  at::Tensor launch();

 private:
  void ask(kernels::ReductionKind kind, const at::Tensor& tensor, const at::Tensor& other = {});

  at::Device device_;
  std::vector<kernels::Reduction> reductions_;
  std::vector<uint64_t> results_;  // the host gives those about CPU tensors at once
  Tensors in_use_;
};

}  // namespace ampguard::internal

// The same small operation on many tensors, in one launch for each GPU.
//
//   MultiTensorApply bulk;
//   for (const at::Tensor& buffer : buffers) copies.push_back(bulk.clone(buffer));
//   bulk.launch();  // only now do the copies have their values
//
// ATen takes, at once, what is on the CPU, is sparse, has more than three axes that cannot be merged, or is being
// captured in a CUDA graph.
#pragma once

#include <map>
#include <vector>

#include "ampguard/core/types.h"
#include "kernels/apply.h"

namespace ampguard::internal {

class MultiTensorApply {
 public:
  explicit MultiTensorApply(double factor = 1) : factor_(factor) {}
  // With an fp32 scalar on the tensors' device for a factor. Not for add().
  explicit MultiTensorApply(at::Tensor factor) : held_factor_(std::move(factor)) {}

  at::Tensor clone(const at::Tensor& from);
  // `from` times the factor, in fp32 or wider.
  at::Tensor product(const at::Tensor& from);
  // In place, in fp32 or wider.
  void multiply(const at::Tensor& tensor);
  // Adds that product to `sum`, and returns `sum`.
  at::Tensor add(const at::Tensor& sum, const at::Tensor& from);

  // These two return false, with nothing done, if the kernel cannot.
  bool try_to_copy(const at::Tensor& to, const at::Tensor& from);
  // As though both were flattened and `from` had lost its first `skipped` elements, until either ends.
  bool try_to_move(kernels::ApplyKind kind, const at::Tensor& to, const at::Tensor& from, int64_t skipped = 0);

  void launch();

 private:
  struct OnDevice {
    bool is_captured = false;
    std::vector<kernels::ApplyOp> moves = {};
  };

  bool reaches(const at::Tensor& tensor);

  double factor_ = 1;
  at::Tensor held_factor_;
  std::map<at::DeviceIndex, OnDevice> devices_;
  Tensors in_use_;  // so that no result is given the memory of a source
};

}  // namespace ampguard::internal

// One number about each of many tensors, in one launch and with no wait.
//
//   MultiTensorReduce multi_reduce(device);
//   for (const at::Tensor& weight : weights) multi_reduce.checksum(weight);
//   const at::Tensor checksums = multi_reduce.launch();

#include <vector>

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

// Many small tensors as one, so that ATen's operators take one launch for all of them.

#include <functional>
#include <vector>

namespace ampguard::internal {

// Dense tensors, flattened and end to end. Each that is not of this type and on this device takes a launch of its own.
at::Tensor flatten_tensors(const Tensors& tensors, const at::TensorOptions& options);
// The way back, not through their version counters.
void unflatten_into(const at::Tensor& packed, const Tensors& tensors);

// `update` writes its first argument element by element, and may read both. On a GPU it is given packs of the pairs,
// so the number of calls follows the bytes and not the tensors. A pair is dense, and of one shape and device.
void update_coalesced(const std::vector<std::pair<at::Tensor, at::Tensor>>& pairs,
                      const std::function<void(const at::Tensor& target, const at::Tensor& source)>& update);

}  // namespace ampguard::internal

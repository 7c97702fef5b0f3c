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

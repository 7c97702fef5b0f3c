// The same small operation on many tensors, in one launch for each GPU.
//
//   Bulk bulk;
//   for (const at::Tensor& buffer : buffers) copies.push_back(bulk.clone(buffer));
//   bulk.launch();  // only now do the copies have their values
//
// ATen takes, at once, what is on the CPU or is not a dense block of a type that the kernel reads.
#pragma once

#include <map>
#include <vector>

#include "ampguard/base/types.h"
#include "kernels/transfer.h"

namespace ampguard::internal {

class Bulk {
 public:
  // If the fp32 scalar `only_if_finite` is not, no sum is changed and new tensors hold anything.
  explicit Bulk(double factor = 1, at::Tensor only_if_finite = {})
      : factor_(factor), only_if_finite_(std::move(only_if_finite)) {}

  at::Tensor clone(const at::Tensor& from);
  // False, with nothing done, if the kernel cannot.
  bool try_to_copy(const at::Tensor& to, const at::Tensor& from);
  // `from` times the factor, in fp32 or wider.
  at::Tensor product(const at::Tensor& from);
  // `sum` plus that product. It is `sum` itself, unless ATen has to do it and `only_if_finite` is given.
  at::Tensor add(const at::Tensor& sum, const at::Tensor& from);
  // The products of all of `tensors`, end to end, in fp32 on `device`.
  at::Tensor joined_products(const Tensors& tensors, at::Device device);

  void launch();

 private:
  bool try_to_move(kernels::MoveKind kind, const at::Tensor& to, const at::Tensor& from);

  double factor_;
  at::Tensor only_if_finite_;
  std::map<at::DeviceIndex, std::vector<kernels::Move>> moves_;
  Tensors in_use_;  // so that no result is given the memory of a source
};

}  // namespace ampguard::internal

// A Deviation says how far a result is from the exact one.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cfloat>

namespace ampguard::internal {

struct Rounding {
  at::ScalarType type = at::kDouble;
  double relative = 0;
  double smallest_normal = FLT_MIN;
};

struct Deviation {
  // These are shares of the exact result's L2 norm and of its largest element. The first shows an error that is spread
  // over a result, and the second one that is in a small part of it.
  std::array<double, 2> shares = {};
  bool has_left_some_out = false;
};

// The result is flat, dense and in fp64.
at::Tensor as_real_numbers(const at::Tensor& tensor, at::Device device);

// An element that `type` cannot hold is left out, because its overflow is no fault of the kernel's.
Deviation deviation_of(const at::Tensor& tensor, const at::Tensor& reference, at::ScalarType type,
                       const Rounding& rounding);

// The result is `actual`, moved towards `exact` by the largest `slack` near each element. All are as_real_numbers().
at::Tensor less_its_slack(const at::Tensor& actual, const at::Tensor& exact, const at::Tensor& slack);

}  // namespace ampguard::internal

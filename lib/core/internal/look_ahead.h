// For a loop over thousands of parameters and their gradients, in which most of the time would go into cache misses.
#pragma once

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {

// How far ahead each stage is of the next. It follows a pointer that the one before has had time to fetch.
inline constexpr size_t kLookAheadStage = 4;
inline constexpr size_t kLookAhead = 4 * kLookAheadStage;

// `parameter_in` gives the parameter that comes so many turns later. Call it only if kLookAhead more are to come.
template <class ParameterIn>
void look_ahead(const ParameterIn& parameter_in) {
  prefetch_description(parameter_in(4 * kLookAheadStage));
  prefetch_parts(parameter_in(3 * kLookAheadStage));
  prefetch_description(parameter_in(2 * kLookAheadStage).mutable_grad());
  prefetch_parts(parameter_in(kLookAheadStage).mutable_grad());
}

// `parameter` is an element of `all`.
inline void look_ahead(const at::Tensor& parameter, const Tensors& all) {
  const size_t index = &parameter - all.data();
  if (index + kLookAhead < all.size())
    look_ahead([&](size_t turns) -> const at::Tensor& { return all[index + turns]; });
}

}  // namespace ampguard::internal

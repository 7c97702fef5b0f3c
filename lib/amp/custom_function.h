// These helpers give a custom autograd function's backward the autocast of its forward, as PyTorch's custom_fwd and
// custom_bwd do.
//
//   struct Square : torch::autograd::Function<Square> {
//     static torch::Tensor forward(torch::autograd::AutogradContext* context, const torch::Tensor& a) {
//       ampguard::remember_autocast(context);
//       context->save_for_backward({a});
//       return a.mm(a);
//     }
//     static ampguard::Tensors backward(torch::autograd::AutogradContext* context, const ampguard::Tensors& out) {
//       const ampguard::AutocastOfForward autocast(context);
//       const torch::Tensor a = context->get_saved_variables()[0];
//       return {out[0].mm(a.t()) + a.t().mm(out[0])};
//     }
//   };
#pragma once

#include "ampguard/amp/autocast.h"

namespace torch::autograd {
struct AutogradContext;
}

namespace ampguard {

void remember_autocast(torch::autograd::AutogradContext* context);

// If the forward pass had no autocast, neither has this scope.
class AutocastOfForward {
 public:
  [[nodiscard("an AutocastOfForward without a name ends at once")]] explicit AutocastOfForward(
      torch::autograd::AutogradContext* context);

 private:
  std::optional<Autocast> cpu_;
  std::optional<Autocast> cuda_;
};

}  // namespace ampguard

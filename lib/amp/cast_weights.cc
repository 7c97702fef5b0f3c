#include "ampguard/amp/cast_weights.h"

#include "ampguard/base/internal/checks.h"
#include "ampguard/base/internal/modules.h"

namespace ampguard {

void cast_weights(torch::nn::Module& model, c10::ScalarType dtype) {
  AMPGUARD_CHECK_OPTION(c10::isFloatingType(dtype), "cast_weights' dtype", dtype, "a floating type");
  for (torch::nn::Module* module : internal::all_modules(model)) {
    const bool keeps_statistics = module->named_buffers(/*recurse=*/false).contains("running_mean");
    if (keeps_statistics || internal::batch_norm_options(*module) != nullptr) continue;
    for (const at::Tensor& weight : module->parameters(/*recurse=*/false)) {
      if (!weight.is_floating_point() || weight.scalar_type() == dtype) continue;
      weight.set_data(weight.detach().to(dtype));
      if (weight.grad().defined()) weight.mutable_grad() = weight.grad().to(dtype);
    }
  }
  internal::flatten_rnns(model);
}

}  // namespace ampguard

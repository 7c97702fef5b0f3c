#include "ampguard/amp/cast_weights.h"

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/io/internal/parameter_registry.h"

namespace ampguard {

void cast_weights(torch::nn::Module& model, c10::ScalarType dtype) {
  AMPGUARD_CHECK_OPTION(c10::isFloatingType(dtype), "cast_weights' dtype", dtype, "a floating type");
  // An optimizer may refuse, so nothing is changed until each has been asked.
  std::vector<std::pair<at::Tensor, at::Tensor>> weights_and_values;
  for (torch::nn::Module* module : internal::all_modules(model)) {
    const bool keeps_statistics = module->named_buffers(/*recurse=*/false).contains("running_mean");
    if (keeps_statistics || internal::batch_norm_options(*module) != nullptr) continue;
    for (const at::Tensor& weight : module->parameters(/*recurse=*/false)) {
      if (weight.is_floating_point() && weight.scalar_type() != dtype)
        weights_and_values.emplace_back(weight, internal::values_for_a_cast(weight));
    }
  }
  for (auto& [weight, values] : weights_and_values) {
    weight.set_data(values.to(dtype));
    internal::refresh_masters(weight, std::exchange(values, {}));
    if (weight.grad().defined()) weight.mutable_grad() = weight.grad().to(internal::wide_type(dtype));
  }
  internal::flatten_rnns(model);
}

}  // namespace ampguard

#include "ampguard/train/internal/before_step.h"

#include "ampguard/core/internal/multi_tensor_apply.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/optim/internal/stock_adapter.h"

namespace ampguard::internal {

void show_gradients(Setup& setup, const Tensors& holders, double count, Transaction& inspection) {
  const at::NoGradGuard no_grad;
  const auto in_model = names_in(setup.model);
  const Tensors parameters = setup.parameters();
  const Names in_optimizer = setup.adapter->names();
  NamedTensors gradients;
  MultiTensorApply unscaling(1 / (setup.scaler.get_scale() * count));
  for (size_t index = 0; index < holders.size(); ++index) {
    at::Tensor& gradient = holders[index].mutable_grad();
    if (!gradient.defined()) continue;
    gradient = unscaling.product(gradient.is_sparse() ? widened(gradient).coalesce() : gradient);
    const auto name = in_model.find(identity_of(parameters[index]));
    std::string key = name != in_model.end() ? name->second : in_optimizer->at(index);
    while (gradients.contains(key)) key += '\'';
    gradients.insert(key, setup.adapter->shards().without_padding(gradient, parameters[index]));
  }
  unscaling.launch();
  const Scaling as_they_are{.device = setup.device,
                            .scale = std::make_shared<const DecisionCell>(setup.device, kernels::Decision{})};
  const bool are_finite =
      judge_gradients(holders, in_optimizer, inspection, as_they_are)->read().outcome == kernels::Outcome::kApplied;
  if (setup.control_plane.on_any_rank(Call::kStep, !are_finite)) return;
  const ScopeGuard guard = setup.inside("before_step");
  setup.control_plane.run_on_all(Call::kCallback, [&] { setup.options.callbacks.before_step(gradients); });
}

}  // namespace ampguard::internal

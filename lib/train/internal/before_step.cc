#include "ampguard/train/internal/before_step.h"

#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/optim/internal/transaction.h"

namespace ampguard::internal {

void run_before_step(TrainerContext& context, const Tensors& holders, double count, Transaction& inspection) {
  const at::NoGradGuard no_grad;
  const auto in_model = names_in(context.model);
  const Tensors parameters = context.parameters();
  const SharedNames in_optimizer = context.adapter->names();
  NamedTensors gradients;
  MultiTensorApply unscaling(1 / (context.scaler.get_scale() * count));
  for (size_t index = 0; index < holders.size(); ++index) {
    at::Tensor& gradient = holders[index].mutable_grad();
    if (!gradient.defined()) continue;
    gradient = unscaling.product(gradient.is_sparse() ? widened(gradient).coalesce() : gradient);
    const auto name = in_model.find(identity_of(parameters[index]));
    std::string key = name != in_model.end() ? name->second : in_optimizer->at(index);
    while (gradients.contains(key)) key += '\'';
    gradients.insert(key, context.adapter->shards().without_padding(gradient, parameters[index]));
  }
  unscaling.launch();
  const ScaleInputs unscaled{.device = context.device,
                             .scale = std::make_shared<const DeviceDecision>(context.device, kernels::Decision{})};
  const bool are_finite =
      inspection.check(holders, in_optimizer, unscaled)->read().outcome == kernels::Outcome::kApplied;
  if (context.control_plane.on_any_rank(SyncPoint::kStep, !are_finite)) return;
  const ScopeGuard guard = context.inside("before_step");
  context.control_plane.run_on_all(SyncPoint::kCallback, [&] { context.options.callbacks.before_step(gradients); });
}

}  // namespace ampguard::internal

#include <torch/optim/sgd.h>

#include "ampguard/optim/internal/group_settings.h"

namespace ampguard {
namespace {

internal::GroupPlan plan_sgd(const GroupOptions& options) {
  const double momentum = options.momentum.value_or(0);
  const double dampening = options.dampening.value_or(0);
  const bool nesterov = options.nesterov.value_or(false);
  TORCH_CHECK_VALUE(!nesterov || (momentum > 0 && dampening == 0),
                    "ampguard: nesterov needs momentum above 0 and no dampening, but momentum is ", momentum,
                    " and dampening is ", dampening);
  return {.arithmetic = {.init_momentum_from_grad = 1,
                         .nesterov = nesterov ? 1 : 0,
                         .weight_decay = static_cast<float>(options.weight_decay.value_or(0)),
                         .beta1 = static_cast<float>(momentum),
                         .one_minus_beta1 = static_cast<float>(1 - dampening)},
          .first_moment = momentum != 0};
}

constexpr internal::UpdateRule kSgd = {
    .number = 0,
    .name = "SGD",
    .plan = plan_sgd,
    .stock = internal::stock_types<torch::optim::SGDOptions, torch::optim::SGDParamState>()};

}  // namespace

SGD::SGD(const Parameters& parameters, const SGDOptions& options)
    : Optimizer(parameters.groups,
                internal::GroupSettings(kSgd, {.lr = options.lr,
                                               .momentum = options.momentum,
                                               .dampening = options.dampening,
                                               .weight_decay = options.weight_decay,
                                               .nesterov = options.nesterov,
                                               .maximize = options.maximize,
                                               .compact = options.compact})
                    .to_stock(),
                options.max_grad_norm, options.max_grad_value) {}

}  // namespace ampguard

// This file has the update rules of Adam and AdamW, which differ only in where the weight decay goes.
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>

#include "ampguard/optim/internal/group_settings.h"

namespace ampguard {
namespace {

template <bool kDecoupled>
internal::GroupPlan plan_adam(const GroupOptions& options) {
  const auto [beta1, beta2] = options.betas.value_or(std::pair(0, 0));
  const double decay = options.weight_decay.value_or(0);
  // Differences are taken in double: 1 - 0.999f is off by one part in 80,000.
  return {.arithmetic = {.bias_beta1 = beta1,
                         .bias_beta2 = beta2,
                         .weight_decay = static_cast<float>(kDecoupled ? 0 : decay),
                         .decay_factor = static_cast<float>(kDecoupled ? 1 - (options.lr.value_or(0) * decay) : 1),
                         .beta1 = static_cast<float>(beta1),
                         .one_minus_beta1 = static_cast<float>(1 - beta1),
                         .beta2 = static_cast<float>(beta2),
                         .one_minus_beta2 = static_cast<float>(1 - beta2),
                         .eps = static_cast<float>(options.eps.value_or(0))},
          .first_moment = true,
          .second_moment = true,
          .max_second_moment = options.amsgrad.value_or(false)};
}

constexpr internal::UpdateRule kAdam = {
    .number = 1,
    .name = "Adam",
    .plan = plan_adam<false>,
    .stock = internal::stock_types<torch::optim::AdamOptions, torch::optim::AdamParamState>()};
constexpr internal::UpdateRule kAdamW = {
    .number = 2,
    .name = "AdamW",
    .plan = plan_adam<true>,
    .stock = internal::stock_types<torch::optim::AdamWOptions, torch::optim::AdamWParamState>()};

template <class Options>
std::unique_ptr<torch::optim::OptimizerOptions> adam_settings(const internal::UpdateRule& rule,
                                                              const Options& options) {
  return internal::GroupSettings(rule, {.lr = options.lr,
                                        .betas = options.betas,
                                        .eps = options.eps,
                                        .weight_decay = options.weight_decay,
                                        .amsgrad = options.amsgrad,
                                        .maximize = options.maximize,
                                        .compact = options.compact})
      .to_stock();
}

}  // namespace

Adam::Adam(const Parameters& parameters, const AdamOptions& options)
    : Optimizer(parameters.groups, adam_settings(kAdam, options), options.max_grad_norm, options.max_grad_value) {}

AdamW::AdamW(const Parameters& parameters, const AdamWOptions& options)
    : Optimizer(parameters.groups, adam_settings(kAdamW, options), options.max_grad_norm, options.max_grad_value) {}

}  // namespace ampguard

#include <torch/optim/sgd.h>

#include "ampguard/optim/internal/group_settings.h"

namespace ampguard {
namespace {

internal::GroupPlan plan_muon(const GroupOptions& options) {
  constexpr int64_t kTooManySteps = 100;  // PyTorch has the same limit.
  const double momentum = options.momentum.value_or(0);
  const internal::Orthogonalization how = {
      .coefficients = options.ns_coefficients.value_or(MuonOptions().ns_coefficients),
      .steps = options.ns_steps.value_or(0),
      // With an eps of 0, a direction of 0 would give 0 / 0.
      .eps = std::max<double>(options.eps.value_or(0), std::numeric_limits<float>::min()),
      .adjust_lr_fn = options.adjust_lr_fn.value_or(AdjustLr::kOriginal)};
  internal::check_fraction("Muon's momentum", momentum);
  AMPGUARD_CHECK_OPTION(how.steps < kTooManySteps, "ns_steps", how.steps, c10::str("below ", kTooManySteps));
  AMPGUARD_CHECK_OPTION(how.adjust_lr_fn <= AdjustLr::kSpectralUnclamped, "adjust_lr_fn",
                        static_cast<int>(how.adjust_lr_fn), "one of AdjustLr's values");
  return {.arithmetic = {.nesterov = options.nesterov.value_or(false) ? 1 : 0,
                         .decay_factor =
                             static_cast<float>(1 - (options.lr.value_or(0) * options.weight_decay.value_or(0))),
                         .beta1 = static_cast<float>(momentum),
                         .one_minus_beta1 = static_cast<float>(1 - momentum)},
          .first_moment = true,
          .orthogonalization = how};
}

// LibTorch has no Muon, and SGD's options are the ones that have a momentum for a schedule to cycle.
constexpr internal::UpdateRule kMuon = {
    .number = 3,
    .name = "Muon",
    .plan = plan_muon,
    .stock = internal::stock_types<torch::optim::SGDOptions, torch::optim::SGDParamState>()};

}  // namespace

Muon::Muon(const Parameters& parameters, const MuonOptions& options)
    : Optimizer(parameters.groups,
                internal::GroupSettings(kMuon, {.lr = options.lr,
                                                .momentum = options.momentum,
                                                .eps = options.eps,
                                                .weight_decay = options.weight_decay,
                                                .nesterov = options.nesterov,
                                                .ns_coefficients = options.ns_coefficients,
                                                .ns_steps = options.ns_steps,
                                                .adjust_lr_fn = options.adjust_lr_fn,
                                                .compact = options.compact})
                    .to_stock(),
                options.max_grad_norm, options.max_grad_value) {}

}  // namespace ampguard

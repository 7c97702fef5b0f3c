#include "ampguard/diagnose/internal/anomaly.h"

#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

#include "ampguard/base/internal/precision.h"

namespace ampguard::internal {

using torch::autograd::AnomalyMode;

bool libtorch_checks_for_nan() { return AnomalyMode::is_enabled() && AnomalyMode::should_check_nan(); }

OnExit quieten_anomalies() {
  if (!libtorch_checks_for_nan()) return OnExit(nullptr);
  AnomalyMode::set_enabled(true, /*check_nan=*/false);
  return OnExit([] { AnomalyMode::set_enabled(true, /*check_nan=*/true); });
}

std::string find_anomaly(const at::Tensor& loss, const Tensors& parameters) {
  Tensors suspects;
  for (const at::Tensor& parameter : parameters) {
    if (!all_finite(parameter.grad())) suspects.push_back(parameter);
  }
  if (suspects.empty()) return "";

  Tensors replayed;
  try {
    const OnExit as_it_was([on = AnomalyMode::is_enabled(), checks = AnomalyMode::should_check_nan()] {
      AnomalyMode::set_enabled(on, checks);
    });
    AnomalyMode::set_enabled(true, /*check_nan=*/true);
    replayed = torch::autograd::grad({loss}, suspects, {}, /*retain_graph=*/false, /*create_graph=*/false,
                                     /*allow_unused=*/true);
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  // LibTorch's own check passes over infinities.
  return std::ranges::all_of(replayed, all_finite) ? "" : "backward produced an infinity";
}

}  // namespace ampguard::internal

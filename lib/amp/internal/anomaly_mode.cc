#include "ampguard/amp/internal/anomaly_mode.h"

#include <ATen/ops/ones_like.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include <mutex>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {
namespace {

using torch::autograd::AnomalyMode;

// Trainers on several threads share the one mode, so the last to finish turns its check back on.
std::mutex mode_mutex;
int quiet_scopes = 0;

}  // namespace

bool libtorch_checks_for_nan() {
  const std::scoped_lock lock(mode_mutex);
  return AnomalyMode::is_enabled() && (quiet_scopes > 0 || AnomalyMode::should_check_nan());
}

ScopeGuard suspend_nan_check() {
  if (!libtorch_checks_for_nan()) return ScopeGuard(nullptr);
  const std::scoped_lock lock(mode_mutex);
  ++quiet_scopes;
  AnomalyMode::set_enabled(true, /*check_nan=*/false);
  return ScopeGuard([] {
    const std::scoped_lock again(mode_mutex);
    if (--quiet_scopes == 0) AnomalyMode::set_enabled(AnomalyMode::is_enabled(), /*check_nan=*/true);
  });
}

void suspend_nan_check_for_this_pass() {
  if (!libtorch_checks_for_nan()) return;
  struct Quiet {
    ScopeGuard scope = suspend_nan_check();
  };
  at_end_of_backward([quiet = std::make_shared<Quiet>()]() mutable { quiet.reset(); });
}

void try_backward_unscaled(const at::Tensor& loss) {
  const Tensors leaves = leaves_of(graph_behind({loss}));
  if (leaves.empty()) return;
  std::vector<std::shared_ptr<void>> without_hooks;
  for (const at::Tensor& leaf : leaves) without_hooks.push_back(suspend_hooks(leaf));
  torch::autograd::grad({loss}, leaves, {at::ones_like(loss)}, /*retain_graph=*/true, /*create_graph=*/false,
                        /*allow_unused=*/true);
}

}  // namespace ampguard::internal

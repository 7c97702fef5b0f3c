#include "ampguard/diagnose/internal/replay_pass.h"

#include <ATen/ops/full_like.h>
#include <torch/csrc/autograd/autograd.h>

#include "ampguard/amp/internal/anomaly_mode.h"
#include "ampguard/amp/internal/evaluate.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/bounds_check.h"
#include "ampguard/distributed/internal/control_plane.h"
#include "ampguard/nn/sync_batch_norm.h"

namespace ampguard::internal {
namespace {

// A loss function may call backward() itself.
std::function<void()> set_gradients_aside(const Tensors& parameters) {
  Tensors gradients;
  for (const at::Tensor& parameter : parameters) gradients.push_back(std::exchange(parameter.mutable_grad(), {}));
  return [parameters, gradients] {
    for (size_t index = 0; index < parameters.size(); ++index) parameters[index].mutable_grad() = gradients[index];
  };
}

// Each pass gets a copy of its own, because a loss function may write to its batch.
Batch placed_on(at::Device device, const RecordedBatch& batch) {
  Batch placed;
  for (const at::Tensor& tensor : batch.tensors) {
    const size_t index = placed.size();
    at::Tensor& copy = placed.emplace_back();
    if (!tensor.defined()) continue;
    const bool is_recorded = index < batch.is_on_device.size();
    const at::Device where = !is_recorded ? tensor.device() : (batch.is_on_device[index] ? device : at::kCPU);
    copy = tensor.detach().to(tensor.options().device(where), /*non_blocking=*/false, /*copy=*/true);
    if (tensor.requires_grad()) copy.requires_grad_();
  }
  return placed;
}

std::set<std::string> non_finite_variances(torch::nn::Module& model) {
  const Tensors variances = running_variances(model);
  std::set<std::string> names;
  for (const auto& item : model.named_buffers()) {
    if (distinct({*item}, variances).empty() && !all_finite(*item)) names.insert(item.key());
  }
  return names;
}

}  // namespace

ScopeGuard with_wide_weights(torch::nn::Module& model) {
  std::vector<std::pair<at::Tensor, at::Tensor>> swapped;
  Tensors wide;
  for (const at::Tensor& tensor : distinct(named_state(model).values())) {
    if (!is_narrow(tensor.scalar_type())) continue;
    swapped.emplace_back(tensor, unversioned(tensor));
    wide.push_back(widened(tensor.detach()));
  }
  // Nothing is swapped until all the memory is there.
  for (size_t index = 0; index < wide.size(); ++index) swapped[index].first.set_data(wide[index]);
  return ScopeGuard([swapped] {
    for (const auto& [tensor, narrow] : swapped) tensor.set_data(narrow);
  });
}

ReplayPass::ReplayPass(const ReplaySubject& subject, const RecordedWindow& window, const RecordedBatch& batch,
                       PassKind kind)
    : model_(subject.model),
      device_(device_among(named_state(model_).values())),
      kind_(kind),
      auditor_(subject.auditor),
      recorded_scale_(window.recorded_scale),
      put_gradients_back_(set_gradients_aside(distinct(model_.parameters()))),
      put_state_back_([this] {
        buffers_.restore([&](const at::Tensor& buffer) {
          return data_buffers_.contains(identity_of(buffer)) || tracker_.depends_on_batch(buffer);
        });
        random_.start().restore_on_gpus();
        random_.rewind();
      }),
      draws_(batch, /*uses_states=*/window.was_on_gpu == device_.is_cuda(), /*keeps=*/kind != PassKind::kAsInTraining),
      placed_(placed_on(device_, batch)) {
  mode_->keeps_activations = kind != PassKind::kAsInTraining;
  mode_->is_alone = subject.is_alone;
  mode_->statistics = batch.statistics;
  mode_->loss_scale = window.scale;
  mode_->rank = batch.rank;
  mode_->weight = batch.weight > 0 ? batch.weight : 1;
  set_state(window, batch);
  tracker_.track(placed_);
  if (kind == PassKind::kTraced) trace_ = std::make_unique<OperatorTrace>(named_state(model_), placed_);
  run_forward(subject, window.precision);
  find_trained(window.trained);
}

void ReplayPass::set_state(const RecordedWindow& window, const RecordedBatch& batch) {
  Tensors values;
  for (const auto& item : model_.named_buffers()) {
    if (window.data_buffers.contains(item.key())) data_buffers_.insert(identity_of(*item));
    const at::Tensor* recorded = batch.buffers ? batch.buffers->find(item.key()) : nullptr;
    values.push_back(recorded != nullptr ? *recorded : buffers_.saved()[values.size()]);
  }
  BufferSnapshot(model_, values).restore([&](const at::Tensor& buffer) {
    return data_buffers_.contains(identity_of(buffer));
  });

  if (device_.is_cuda() && batch.generators.size() > 1) {
    Tensors states = batch.generators;
    const size_t own = 1 + device_.index();
    states.resize(std::max(states.size(), own + 1), batch.generators[1]);
    std::swap(states[1], states[own]);
    RandomSnapshot(device_, states).restore_on_gpus();
  }
  if (!batch.statistics.empty()) number_sync_batch_norms(model_);
}

std::shared_ptr<void> ReplayPass::intercepting(bool is_forward) {
  return intercept_operators([this, is_forward](OperatorCall& call) {
    const auto run = [&] {
      if (is_forward && kind_ != PassKind::kAsInTraining) check_bounds(call);
      weights_.before(call);
      if (auditor_ != nullptr) return auditor_->run(call, trace_->running_operator());
      if (!draws_.run(call)) call.run();
    };
    trace_ && is_forward && call.is_outermost() ? trace_->observe(call, run) : run();
  });
}

void ReplayPass::run_forward(const ReplaySubject& subject, at::ScalarType precision) {
  const std::set<std::string> spoiled_before = non_finite_variances(model_);
  const at::AutoGradMode with_grad(true);
  error_ = error_of([&] {
    const c10::DebugInfoGuard replaying(ReplayMode::kind(), mode_);
    const std::shared_ptr<void> seen = intercepting(/*is_forward=*/true);
    loss_ = evaluate(subject.loss, placed_, device_, precision);
    if (loss_) loss_->mean = widened(loss_->mean);
  });
  if (error_) return loss_.reset();
  std::ranges::set_difference(non_finite_variances(model_), spoiled_before, std::back_inserter(spoiled_statistics_));
}

void ReplayPass::find_trained(const Trained& optimizer) {
  if (loss_ && loss_->mean.requires_grad())
    leaves_ = loss_->mean.is_leaf() ? Tensors{loss_->mean} : leaves_of(graph_behind({loss_->mean}));
  std::unordered_set<const void*> seen;
  for (const auto& item : model_.named_parameters()) {
    if (seen.insert(identity_of(*item)).second && item->requires_grad() &&
        !optimizer.not_in_optimizer.contains(item.key()))
      trained_.insert(item.key(), *item);
  }
  // In another process, the optimizer's other tensors can be recognized only by their shapes.
  Tensors unknown = distinct(distinct(leaves_, model_.parameters()), placed_);
  for (size_t index = 0; index < optimizer.outside.size(); ++index) {
    const at::Tensor& outside = optimizer.outside[index];
    const auto found = std::ranges::find_if(unknown, [&](const at::Tensor& leaf) {
      return outside.requires_grad() ? leaf.is_same(outside) : leaf.sizes() == outside.sizes();
    });
    if (found == unknown.end()) continue;
    trained_.insert("outside." + std::to_string(index), *found);
    unknown.erase(found);
  }
}

Tensors ReplayPass::gradients(double scale, bool is_audited) {
  if (!loss_ || !loss_->mean.requires_grad() || trained_.is_empty()) return Tensors(trained_.size());
  const ScopeGuard quiet = suspend_nan_check();
  const at::Tensor seed = at::full_like(loss_->mean, scale);
  mode_->scale_factor = scale / recorded_scale_;
  draws_.begin_backward();
  const c10::DebugInfoGuard replaying(ReplayMode::kind(), mode_);
  // Only recompute() draws in backward.
  const bool is_seen = is_audited || !mode_->keeps_activations;
  const std::shared_ptr<void> seen = is_seen ? intercepting(/*is_forward=*/false) : nullptr;
  return torch::autograd::grad({loss_->mean}, trained_.values(), {seed}, /*retain_graph=*/true, /*create_graph=*/false,
                               /*allow_unused=*/true);
}

}  // namespace ampguard::internal

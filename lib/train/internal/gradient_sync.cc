#include "ampguard/train/internal/gradient_sync.h"

#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>

#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {
namespace {

// When a node on the CPU throws, backward returns while the GPU's autograd thread may still be in one of our hooks.
// That thread takes one task at a time, so it has left the hook once it has finished another.
void wait_for_autograd_thread(at::Device device) {
  const at::AutoGradMode with_grad(true);
  if (device.is_cuda()) error_of([&] { at::ones({}, device).requires_grad_().neg().backward(); });
}

}  // namespace

GradientSync::GradientSync(const TrainerContext& context) : context_(context) {
  if (ranks_ == nullptr) return;
  const TrainerOptions& options = context.options;
  if (options.sharded && !context.adapter->shards().are_split()) {
    Sharding sharding{.shards = std::make_shared<Shards>(options.ranks, options.bucket_bytes),
                      .modules = options.wrapped};
    if (!options.wrapped.empty())
      sharding.wrapped = WrappedModules::wrap(sharding.shards, context.model, options.wrapped);
    context.adapter->shard(std::move(sharding));
  }
  if (!options.wrapped.empty()) wrapped_ = context.adapter->sharding().wrapped.get();
  reducer_ = std::make_unique<GradientReducer>(*ranks_, options.sharded, options.bucket_bytes);
}

// A wrapped module reduces its own gradients, so an undefined tensor stands in the place of each of its parameters.
Tensors GradientSync::reduced_parameters() const {
  Tensors all = context_.parameters();
  for (at::Tensor& parameter : all) {
    if (wrapped_ != nullptr && wrapped_->owns(parameter)) parameter.reset();
  }
  return all;
}

void GradientSync::run_pass(const std::function<void()>& work, const Exchange& exchange, const GradientSums* closing) {
  if (ranks_ == nullptr) {
    work();
    return;
  }
  Coordinator::ServeUnit serve_unit;
  if (wrapped_ != nullptr) {
    serve_unit = std::bind_front(&WrappedModules::serve, wrapped_);
    wrapped_->begin_pass();
  }
  const ScopeGuard even_on_error([&] {
    if (wrapped_ != nullptr) wrapped_->end_pass();
  });
  kept_weight_ = 0;
  if (closing != nullptr) reducer_->begin(reduced_parameters(), closing->sums);
  ScopeGuard on_error([&] { reducer_->abandon(); });
  if (uses_coordinator()) ranks_->coordinator().begin_pass(serve_unit, layer_order_);
  const std::exception_ptr error = error_of(work);
  if (error) wait_for_autograd_thread(ranks_->device());
  if (wrapped_ != nullptr) wrapped_->end_backward();
  if (uses_coordinator()) ranks_->coordinator().end_pass();
  if (closing != nullptr) reducer_->send_the_rest(error ? 0 : kept_weight_);
  exchange(error);
  on_error.release();
}

bool GradientSync::has_to_repeat_pass() {
  return uses_coordinator() && ranks_->coordinator().learn_from_late_arrivals(layer_order_);
}

void GradientSync::before_backward(const at::Tensor& loss, double weight, bool undecided) {
  if (wrapped_ != nullptr) wrapped_->refuse_writes();
  // The coordinator's requests come in an order that differs from rank to rank, so no bucket may go between them.
  if (uses_coordinator()) {
    ranks_->coordinator().begin_backward(weight);
  } else if (reducer_ && reducer_->has_begun() && !undecided) {
    reducer_->send_during_backward(weight);
  }
  if (wrapped_ != nullptr) wrapped_->before_backward(loss, weight, /*reduce_early=*/!undecided);
}

void GradientSync::after_backward(double weight) {
  if (ranks_ != nullptr) {
    if (weight == 0) wait_for_autograd_thread(ranks_->device());
    ranks_->coordinator().end_backward();
  }
  if (weight == 0) clear_gradients(context_.parameters());
  kept_weight_ = weight;
  if (wrapped_ != nullptr) weight > 0 ? wrapped_->reduce_gradients() : wrapped_->end_backward();
}

void GradientSync::accumulate(GradientSums& window, double weight, bool closes) {
  if (ranks_ == nullptr) {
    if (weight > 0 && !window.has_one_batch) window.take_gradients(context_.parameters(), weight);
    return;
  }
  if (weight > 0) window.take_gradients(closes ? Tensors() : context_.parameters(), weight);
  if (wrapped_ == nullptr) return;
  window.add(wrapped_->sums_for(context_.parameters()));
  wrapped_->forget_sums();
}

void GradientSync::abandon() {
  if (reducer_) reducer_->abandon();
  if (wrapped_ != nullptr) wrapped_->forget_sums();
}

// The fused optimizers synchronize before they write. One of torch::optim's may throw on one rank after the others have
// stepped, and then every rank has to know that the step failed midway.
StepResult GradientSync::step_everywhere(const std::function<StepResult()>& take_step) {
  std::vector<StepResult> step;
  try {
    ranks_->control_plane().run_on_all(SyncPoint::kStep, [&] { step.push_back(take_step()); });
  } catch (...) {
    bool& failed_midway = context_.adapter->step_failed_midway();
    failed_midway = failed_midway || !step.empty();
    error_of([&] { failed_midway = ranks_->control_plane().on_any_rank(SyncPoint::kStep, failed_midway); });
    throw;
  }
  return step.front();
}

StepResult GradientSync::step(const GradientSums& closing, const TakeStep& take) {
  if (ranks_ == nullptr) {
    closing.assign_to(context_.parameters());
    return take(context_.parameters(), {closing.total_count});
  }
  if (!reducer_->has_begun()) {
    reducer_->begin(reduced_parameters(), closing.sums);
    reducer_->send_the_rest(0);
  }
  const Tensors sums = reducer_->collect();
  const std::vector<double> counts = ranks_->control_plane().exchange(SyncPoint::kStep, closing.total_count);

  OptimizerAdapter& adapter = *context_.adapter;
  Tensors holders;
  Tensors to_gather;
  adapter.share_decisions_with(ranks_);
  const ScopeGuard tidy_up([&] {
    adapter.share_decisions_with(nullptr);
    clear_gradients(holders);
  });
  StepResult step = step_everywhere([&] {
    const Tensors all = context_.parameters();
    const Tensors reduced = reduced_parameters();
    holders = adapter.shards().shards_of(all);
    for (size_t index = 0; index < all.size(); ++index) {
      const bool has_own_sum = !reduced[index].defined() && index < closing.sums.size();
      holders[index].mutable_grad() = has_own_sum ? closing.sums[index] : sums[index];
      if (holders[index].grad().defined() && !adapter.shards().is_resharded(all[index]))
        to_gather.push_back(all[index]);
    }
    return take(holders, counts);
  });
  if (step.non_finite_elements() == 0 && step.applied()) adapter.shards().all_gather(to_gather);
  return step;
}

}  // namespace ampguard::internal

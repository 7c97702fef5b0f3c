#include "ampguard/train/internal/gradient_sync.h"

#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>

#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/distributed/internal/gradient_reducer.h"

namespace ampguard::internal {

void GradientSync::after_backward(double weight) {
  if (weight == 0) clear_gradients(plan_.parameters());
}

void GradientSync::accumulate(GradientSums& window, double weight, bool /*closes*/) {
  if (weight > 0 && !window.has_one_batch) window.take_gradients(plan_.parameters(), weight);
}

StepResult GradientSync::step(const GradientSums& closing, const TakeStep& take) {
  closing.assign_to(plan_.parameters());
  return take(plan_.parameters(), {closing.total_count});
}

namespace {

// When a node on the CPU throws, backward returns while the GPU's thread may still be in one of our hooks. That
// thread takes one task at a time, so it has left the hook once it has done another.
void wait_for_autograd_thread(at::Device device) {
  const at::AutoGradMode with_grad(true);
  if (device.is_cuda()) error_of([&] { at::ones({}, device).requires_grad_().neg().backward(); });
}

// Each rank has whole parameters. The gradients are all-reduced, or reduce-scattered for a sharded optimizer.
class ReplicatedSync : public GradientSync {
 public:
  explicit ReplicatedSync(const ParallelPlan& plan)
      : GradientSync(plan), ranks_(*plan.ranks), reducer_(ranks_, plan.sharded, plan.bucket_bytes) {}

  bool has_to_repeat_pass() override {
    return takes_requests() && ranks_.coordinator().learn_from_late_arrivals(layer_order_);
  }

  // Requests come in an order that differs from rank to rank, so no bucket may come between them.
  void before_backward(const at::Tensor& /*loss*/, double weight, bool undecided) override {
    if (takes_requests()) {
      ranks_.coordinator().begin_backward(weight);
    } else if (reducer_.has_begun() && !undecided) {
      reducer_.send_during_backward(weight);
    }
  }

  void after_backward(double weight) override {
    if (weight == 0) wait_for_autograd_thread(ranks_.device());
    ranks_.coordinator().end_backward();
    GradientSync::after_backward(weight);
    kept_weight_ = weight;
  }

  void accumulate(GradientSums& window, double weight, bool closes) override {
    if (weight > 0) window.take_gradients(closes ? Tensors() : plan().parameters(), weight);
  }

  void abandon() override { reducer_.abandon(); }

  StepResult step(const GradientSums& closing, const TakeStep& take) override {
    if (!reducer_.has_begun()) {
      reducer_.begin(reduced_parameters(), closing.sums);
      reducer_.send_the_rest(0);
    }
    const Tensors sums = reducer_.collect();
    const std::vector<double> counts = ranks_.control_plane().exchange(SyncPoint::kStep, closing.total_count);

    OptimizerAdapter& adapter = *plan().adapter;
    Tensors holders;  // the parameters, or this rank's shards of them
    Tensors to_gather;
    adapter.share_decisions_with(&ranks_);
    const ScopeGuard tidy_up([&] {
      adapter.share_decisions_with(nullptr);
      clear_gradients(holders);
    });
    StepResult step = step_everywhere([&] {
      const Tensors all = plan().parameters();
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

 protected:
  // It has an undefined tensor in the place of each parameter whose gradients are reduced elsewhere.
  virtual Tensors reduced_parameters() const { return plan().parameters(); }
  virtual Coordinator::ServeUnit serve_unit() const { return nullptr; }

  void run_pass(const std::function<void()>& work, const Exchange& exchange, const GradientSums* closing) override {
    kept_weight_ = 0;
    if (closing != nullptr) reducer_.begin(reduced_parameters(), closing->sums);
    ScopeGuard on_error([&] { reducer_.abandon(); });
    if (takes_requests()) ranks_.coordinator().begin_pass(serve_unit(), layer_order_);
    const std::exception_ptr error = error_of(work);
    if (error) wait_for_autograd_thread(ranks_.device());
    end_own_work();
    if (takes_requests()) ranks_.coordinator().end_pass();
    if (closing != nullptr) reducer_.send_the_rest(error ? 0 : kept_weight_);
    exchange(error);
    on_error.release();
  }
  virtual void end_own_work() {}

 private:
  bool takes_requests() const { return plan().shares_statistics || serve_unit(); }

  // Our optimizers meet before they write. One of torch::optim's may throw on one rank when the others have stepped.
  StepResult step_everywhere(const std::function<StepResult()>& take_step) {
    std::vector<StepResult> step;
    try {
      ranks_.control_plane().run_on_all(SyncPoint::kStep, [&] { step.push_back(take_step()); });
    } catch (...) {
      bool& torn = plan().adapter->step_failed_midway();
      torn = torn || !step.empty();
      error_of([&] { torn = ranks_.control_plane().on_any_rank(SyncPoint::kStep, torn); });
      throw;
    }
    return step.front();
  }

  Ranks& ranks_;
  GradientReducer reducer_;
  double kept_weight_ = 0;
  Coordinator::LayerOrder layer_order_;
};

// The wrapped modules' gradients are reduce-scattered for each micro-batch, and the window holds this rank's shards.
class WrappedSync final : public ReplicatedSync {
 public:
  explicit WrappedSync(const ParallelPlan& plan) : ReplicatedSync(plan), wrapped_(*plan.adapter->sharding().wrapped) {}

  void before_backward(const at::Tensor& loss, double weight, bool undecided) override {
    wrapped_.refuse_writes();
    ReplicatedSync::before_backward(loss, weight, undecided);
    wrapped_.before_backward(loss, weight, /*reduce_early=*/!undecided);
  }

  void after_backward(double weight) override {
    ReplicatedSync::after_backward(weight);
    weight > 0 ? wrapped_.reduce_gradients() : wrapped_.end_backward();
  }

  void accumulate(GradientSums& window, double weight, bool closes) override {
    ReplicatedSync::accumulate(window, weight, closes);
    window.add(wrapped_.sums_for(plan().parameters()));
    wrapped_.forget_sums();
  }

  void abandon() override {
    ReplicatedSync::abandon();
    wrapped_.forget_sums();
  }

 private:
  Tensors reduced_parameters() const override {
    Tensors all = plan().parameters();
    for (at::Tensor& parameter : all) {
      if (wrapped_.owns(parameter)) parameter.reset();
    }
    return all;
  }
  Coordinator::ServeUnit serve_unit() const override { return std::bind_front(&WrappedModules::serve, &wrapped_); }

  void run_pass(const std::function<void()>& work, const Exchange& exchange, const GradientSums* closing) override {
    wrapped_.begin_pass();
    const ScopeGuard even_on_error([&] { wrapped_.end_pass(); });
    ReplicatedSync::run_pass(work, exchange, closing);
  }
  void end_own_work() override { wrapped_.end_backward(); }

  WrappedModules& wrapped_;
};

}  // namespace

std::unique_ptr<GradientSync> GradientSync::of(const ParallelPlan& plan) {
  if (!plan.ranks) return std::make_unique<GradientSync>(plan);
  if (plan.sharded && !plan.adapter->shards().are_split()) {
    Sharding sharding{.shards = std::make_shared<Shards>(plan.ranks, plan.bucket_bytes), .modules = plan.wrapped};
    if (!plan.wrapped.empty()) sharding.wrapped = WrappedModules::wrap(sharding.shards, plan.model, plan.wrapped);
    plan.adapter->shard(std::move(sharding));
  }
  if (plan.wrapped.empty()) return std::make_unique<ReplicatedSync>(plan);
  return std::make_unique<WrappedSync>(plan);
}

}  // namespace ampguard::internal

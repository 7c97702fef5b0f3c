#include "ampguard/distributed/internal/gradient_reducer.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/distributed/internal/control_plane.h"

namespace ampguard::internal {
namespace {

using kernels::ApplyKind;

// A sparse one is widened first, because its repeated rows are summed on the way.
at::Tensor flattened(const at::Tensor& gradient) {
  return (gradient.is_sparse() ? widened(gradient).to_dense() : gradient).detach().reshape(-1);
}

at::Tensor as_reals(const at::Tensor& buffer) { return buffer.is_complex() ? at::view_as_real(buffer) : buffer; }

// A step needs a gradient in its weight's order, and would otherwise take a launch for each.
at::Tensor laid_out_like(const at::Tensor& parameter, const at::Tensor& flat, MultiTensorApply& multi_apply) {
  at::Tensor sum = flat.view(parameter.sizes());
  if (!parameter.is_cuda() || parameter.is_contiguous()) return sum;
  const at::Tensor reordered = at::empty_like(parameter.detach(), sum.scalar_type());
  return multi_apply.try_to_copy(reordered, sum) ? reordered : sum;
}

}  // namespace

GradientReducer::GradientReducer(Ranks& ranks, bool scatter, int64_t bucket_bytes)
    : ranks_(ranks), scatter_(scatter), bucket_bytes_(bucket_bytes) {}

void GradientReducer::begin(const Tensors& parameters, const Tensors& earlier) {
  finish_sending();
  parameters_ = parameters;
  for (at::Tensor& parameter : parameters_) {
    if (parameter.defined() && !can_have_gradient(parameter)) parameter.reset();
  }
  earlier_ = earlier;
  earlier_.resize(parameters.size());
  count_ = 0;
  buckets_ = make_buckets(parameters_, scatter_ ? ranks_.size() : 1, bucket_bytes_, /*widen=*/true);
  results_.resize(buckets_.size());
  // Now, while an allocation that fails can still be told to the other ranks.
  for (size_t index = 0; index < buckets_.size(); ++index) {
    at::Tensor& result = results_[index];
    const Bucket& bucket = buckets_[index];
    if (result.defined() && result.numel() == bucket.width && result.scalar_type() == bucket.type) continue;
    result = at::zeros({bucket.width}, at::device(ranks_.device()).dtype(bucket.type));
  }
  sent_.assign(parameters.size(), {});
  begun_ = true;
}

void GradientReducer::fill(const at::Tensor& buffer, const Bucket& bucket) {
  bool has_gaps = false;
  for (const Bucket::Slot& slot : bucket.slots) {
    const at::Tensor gradient = count_ > 0 ? parameters_[slot.index].grad() : at::Tensor();
    sent_[slot.index] = {.gradient = gradient,
                         .version = gradient.defined() ? version_of(gradient) : 0,
                         .anything = gradient.defined() || earlier_[slot.index].defined()};
    has_gaps = has_gaps || !sent_[slot.index].anything;
  }
  if (has_gaps && !scatter_) buffer.zero_();

  MultiTensorApply copies;
  for (const Bucket::Slot& slot : bucket.slots) {
    const at::Tensor& earlier = earlier_[slot.index];
    if (!earlier.defined() || copies.try_to_move(ApplyKind::kCopyBytes, slot.columns_of(buffer), earlier)) continue;
    for_matching_views(slot.columns_of(buffer), flattened(earlier),
                       [](const auto& to, const auto& from) { to.copy_(from); });
  }
  copies.launch();

  MultiTensorApply products(count_);
  for (const Bucket::Slot& slot : bucket.slots) {
    const at::Tensor& gradient = sent_[slot.index].gradient;
    const ApplyKind kind = earlier_[slot.index].defined() ? ApplyKind::kAdd : ApplyKind::kMultiply;
    if (!gradient.defined() || products.try_to_move(kind, slot.columns_of(buffer), gradient)) continue;
    for_matching_views(slot.columns_of(buffer), flattened(gradient), [&](at::Tensor to, const at::Tensor& from) {
      if (kind == ApplyKind::kAdd) {
        to.add_(from, count_);
      } else if (from.scalar_type() == to.scalar_type()) {
        at::mul_out(to, from, count_);
      } else {
        to.copy_(from).mul_(count_);
      }
    });
  }
  products.launch();
}

void GradientReducer::finish_sending() {
  for (Pending& bucket : under_way_) bucket.wait_on_stream();
  under_way_.clear();
}

void GradientReducer::send_next() {
  const at::NoGradGuard no_grad;
  const Bucket& bucket = buckets_.at(under_way_.size());
  const at::Tensor& result = results_[under_way_.size()];
  Collectives& collectives = ranks_.collectives();
  or_end_job(collectives, [&] {
    const at::Tensor buffer = scatter_ ? result.new_zeros({ranks_.size(), bucket.width}) : result.unsqueeze(0);
    fill(buffer, bucket);
    under_way_.push_back(scatter_ ? collectives.reduce_scatter(as_reals(result), as_reals(buffer))
                                  : collectives.all_reduce(as_reals(result)));
  });
}

void GradientReducer::send_complete_buckets() {
  while (under_way_.size() < buckets_.size() && awaited_[under_way_.size()] == 0) send_next();
  ranks_.collectives().make_progress();
}

void GradientReducer::send_during_backward(double count) {
  hooks_.clear();
  count_ = count;
  awaited_.assign(buckets_.size(), 0);
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    for (const Bucket::Slot& slot : buckets_[bucket].slots) {
      std::shared_ptr<void> hook = when_gradient_arrives(parameters_[slot.index], [this, bucket] {
        const std::scoped_lock lock(mutex_);
        if (awaited_[bucket] > 0) --awaited_[bucket];
        send_complete_buckets();
      });
      if (!hook) continue;
      ++awaited_[bucket];
      hooks_.push_back(std::move(hook));
    }
  }
}

void GradientReducer::send_the_rest(double count) {
  hooks_.clear();
  count_ = count;
  while (under_way_.size() < buckets_.size()) send_next();
}

Tensors GradientReducer::collect() {
  finish_sending();
  // For each parameter, how many ranks sent something; and last, how many gradients changed after they were sent.
  const at::Tensor tally = at::zeros({std::ssize(parameters_) + 1}, at::kLong);
  auto* const counts = tally.data_ptr<int64_t>();
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (!parameters_[index].defined()) continue;
    const Sent& sent = sent_[index];
    const at::Tensor now = count_ > 0 ? parameters_[index].grad() : at::Tensor();
    counts[index] = sent.anything ? 1 : 0;
    if (!now.is_same(sent.gradient) || (now.defined() && version_of(now) != sent.version)) ++counts[parameters_.size()];
  }
  ranks_.control_plane().host().all_reduce(tally).wait();
  if (counts[parameters_.size()] > 0) {
    // A backward pass that runs another inside it can write a gradient twice.
    send_the_rest(count_);
    return collect();
  }

  Tensors sums(parameters_.size());
  MultiTensorApply reordering;
  for (size_t index = 0; index < buckets_.size(); ++index) {
    for (const Bucket::Slot& slot : buckets_[index].slots) {
      if (counts[slot.index] == 0) continue;
      const at::Tensor sum = slot.columns_of(results_[index]);
      sums[slot.index] = scatter_ ? sum : laid_out_like(parameters_[slot.index], sum, reordering);
    }
  }
  reordering.launch();
  abandon();
  return sums;
}

void GradientReducer::abandon() {
  finish_sending();
  sent_.clear();
  earlier_.clear();
  if (scatter_) results_.clear();
  begun_ = false;
}

}  // namespace ampguard::internal

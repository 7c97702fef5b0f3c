#include "ampguard/distributed/internal/gradient_reducer.h"

#include <ATen/ops/empty_like.h>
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

at::Tensor as_reals(const at::Tensor& buffer) { return buffer.is_complex() ? at::view_as_real(buffer) : buffer; }

// A step needs each gradient in its weight's memory order, and would otherwise take a launch to reorder each.
at::Tensor laid_out_like(const at::Tensor& parameter, const at::Tensor& flat, MultiTensorApply& multi_apply) {
  at::Tensor sum = flat.view(parameter.sizes());
  if (!parameter.is_cuda() || parameter.is_contiguous()) return sum;
  at::Tensor reordered = at::empty_like(parameter.detach(), sum.scalar_type());
  multi_apply.copy(reordered, sum);
  return reordered;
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
  // The buffers are allocated here, while a failure can still be reported to the other ranks.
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
    if (earlier.defined()) copies.write_rows(ApplyKind::kCopyBytes, slot.columns_of(buffer), earlier);
  }
  copies.launch();

  MultiTensorApply products(count_);
  for (const Bucket::Slot& slot : bucket.slots) {
    const at::Tensor& gradient = sent_[slot.index].gradient;
    const ApplyKind kind = earlier_[slot.index].defined() ? ApplyKind::kAdd : ApplyKind::kMultiply;
    if (gradient.defined()) products.write_rows(kind, slot.columns_of(buffer), gradient);
  }
  products.launch();
}

void GradientReducer::finish_sending() {
  for (Pending& bucket : in_flight_) bucket.wait_on_stream();
  in_flight_.clear();
}

void GradientReducer::send_next() {
  const at::NoGradGuard no_grad;
  const Bucket& bucket = buckets_.at(in_flight_.size());
  const at::Tensor& result = results_[in_flight_.size()];
  Collectives& collectives = ranks_.collectives();
  or_end_job(collectives, [&] {
    const at::Tensor buffer = scatter_ ? result.new_zeros({ranks_.size(), bucket.width}) : result.unsqueeze(0);
    fill(buffer, bucket);
    in_flight_.push_back(scatter_ ? collectives.reduce_scatter(as_reals(result), as_reals(buffer))
                                  : collectives.all_reduce(as_reals(result)));
  });
}

void GradientReducer::send_complete_buckets() {
  while (in_flight_.size() < buckets_.size() && awaited_[in_flight_.size()] == 0) send_next();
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
  while (in_flight_.size() < buckets_.size()) send_next();
}

Tensors GradientReducer::collect() {
  finish_sending();
  // Each element counts the ranks that sent a gradient for one parameter. The last counts the gradients that changed
  // after they were sent.
  const at::Tensor totals = at::zeros({std::ssize(parameters_) + 1}, at::kLong);
  auto* const counts = totals.data_ptr<int64_t>();
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (!parameters_[index].defined()) continue;
    const Sent& sent = sent_[index];
    const at::Tensor now = count_ > 0 ? parameters_[index].grad() : at::Tensor();
    counts[index] = sent.anything ? 1 : 0;
    if (!now.is_same(sent.gradient) || (now.defined() && version_of(now) != sent.version)) ++counts[parameters_.size()];
  }
  ranks_.control_plane().host().all_reduce(totals).wait();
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

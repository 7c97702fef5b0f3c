#include "ampguard/optim/internal/transaction.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/optim/internal/unscaler.h"

namespace ampguard::internal {

const Transaction::Captured& Transaction::capture(const ScaleInputs& scaling) {
  Captured run{.tables = {}, .scaling = scaling, .decision = nullptr};
  beside_capture(scaling.device, [&] {
    run.tables.send(scaling.device, tensors, groups);
    run.decision =
        DeviceDecision(scaling.device, kernels::Decision{}, names, scaling.max_overflows_at_floor).for_graphs();
  });
  run.graph.add_captured(scaling.device);
  std::erase_if(captured_, [](const Captured& earlier) { return !earlier.graph.any_alive(); });
  return captured_.emplace_back(std::move(run));
}

bool Transaction::is_in_graphs() const {
  return std::ranges::any_of(captured_, [](const Captured& run) { return run.graph.any_alive(); });
}

void Transaction::send_to_graphs(size_t group, const kernels::GroupRule& rule) {
  for (Captured& run : captured_) {
    if (run.graph.any_alive()) run.tables.send_group(group, rule);
  }
}

void Transaction::refuse_while_in_graphs(const char* change) const {
  TORCH_CHECK(std::ranges::none_of(captured_, [](const Captured& run) { return run.graph.any_alive_after_sync(); }),
              "ampguard: ", change,
              " is refused while a CUDA graph holds this optimizer's step, because its replays could not follow. Reset "
              "the graph first, and capture it again afterwards.");
}

void Transaction::refuse_moved_weights() const {
  const auto is_in_place = [](const kernels::TensorSlot& then, const kernels::TensorSlot& now) {
    return then.master == nullptr || now.master == nullptr || (then.master == now.master && then.narrow == now.narrow);
  };
  for (const Captured& run : captured_) {
    if (run.graph.any_alive() && run.tables.tensors().size() == tensors.size() &&
        !std::ranges::equal(run.tables.tensors(), tensors, is_in_place)) {
      refuse_while_in_graphs("a step after a move of the weights");
    }
  }
}

void Transaction::make_running_copy(const ScaleInputs& scaling) {
  if (running_copy_ && running_copy_->device() == scaling.device) return;
  const auto make = [&] {
    running_copy_ = std::make_shared<const DeviceDecision>(scaling.device, kernels::Decision{});
  };
  capture_on(scaling.device) != 0 ? beside_capture(scaling.device, make) : make();
}

SharedDecision Transaction::run(const ScaleInputs& scaling, const std::optional<Update>& update) {
  const c10::DeviceGuard on_device(scaling.device);
  kernels::Backend& backend = backend_for(scaling.device);
  const c10::Stream stream = current_stream(scaling.device);

  refuse_moved_weights();
  make_running_copy(scaling);
  for (size_t index = 0; index < scaling.overflows.size(); ++index) {
    const NotedOverflows* noted = scaling.overflows[index];
    if (noted == nullptr || tensors.at(index).gradient == nullptr) continue;
    tensors[index].found_inf_count = noted->count;
    tensors[index].found_inf = address_for<kernels::FoundInf>(noted->bytes, stream);
  }
  const Captured* captured = capture_on(scaling.device) != 0 ? &capture(scaling) : nullptr;
  if (captured == nullptr) tables_.send(scaling.device, tensors, groups);
  SharedDecision decision = captured != nullptr ? captured->decision
                                                : std::make_shared<const DeviceDecision>(
                                                      scaling.device, names, scaling.max_overflows_at_floor);
  kernels::Step step = (captured != nullptr ? captured->tables : tables_).step_on(stream);
  step.decision = decision->address(stream);
  step.latest = running_copy_->address(stream);
  step.scale = &scaling.scale->address(stream)->next;
  step.pending = scaling.pending ? &scaling.pending->address(stream)->next : nullptr;
  step.earlier = scaling.earlier ? scaling.earlier->address(stream) : nullptr;
  step.policy = scaling.policy;
  step.divisor = scaling.divisor;
  step.already_unscaled = scaling.already_unscaled;
  step.has_gradient = std::ranges::any_of(tensors, [](const auto& tensor) { return tensor.gradient != nullptr; });
  step.keeps_squares = scaling.keeps_squares;
  if (update) {
    step.progress = address_for<kernels::Progress>(update->progress, stream);
    step.max_norm = update->max_norm;
    step.max_value = static_cast<float>(update->max_value);
    step.one_minus_ema_decay = static_cast<float>(update->one_minus_ema_decay);
  }

  const kernels::Context context = context_for(stream);
  backend.measure(step, context);
  at::Tensor shares;
  if (update && update->share) {
    const at::Tensor mine = allocate_bytes(scaling.device, sizeof(kernels::Decision));
    kernels::Step alone = step;
    alone.progress = nullptr;
    alone.latest = nullptr;
    alone.decision = address_for<kernels::Decision>(mine, stream);
    backend.decide(alone, context);
    shares = update->share(mine);
    step.shard_decisions = address_for<kernels::Decision>(shares, stream);
    step.shard_count = static_cast<int64_t>(shares.nbytes() / sizeof(kernels::Decision));
  }
  backend.decide(step, context);
  if (update) backend.commit(step, context);
  latest_ = is_in_graphs() ? running_copy_->for_graphs(*decision) : decision;
  return decision;
}

SharedDecision Transaction::check(const Tensors& parameters, const SharedNames& their_names,
                                  const ScaleInputs& scaling) {
  const at::NoGradGuard no_grad;
  // The kernel reads each gradient as one dense block of fp32, in any order.
  Tensors blocks;
  std::vector<std::pair<at::Tensor, at::Tensor>> conversions;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    at::Tensor& block = blocks.emplace_back();
    if (!gradient.defined()) continue;
    block = stored_numbers(gradient.is_sparse() ? gradient.coalesce() : gradient.resolve_conj()).to(scaling.device);
    if (block.scalar_type() == at::kFloat && block.is_non_overlapping_and_dense()) continue;
    block = conversions.emplace_back(at::empty_like(block, at::kFloat), block).first;
  }
  update_coalesced(conversions, [](const at::Tensor& block, const at::Tensor& values) { block.copy_(values); });

  const c10::Stream stream = current_stream(scaling.device);
  names = their_names;
  tensors.clear();
  for (const at::Tensor& block : blocks) {
    kernels::TensorSlot& slot = tensors.emplace_back();
    if (!block.defined()) continue;
    record_stream(block, stream);
    slot.gradient = block.const_data_ptr();
    slot.size = block.numel();
  }
  return run(scaling, std::nullopt);
}

}  // namespace ampguard::internal

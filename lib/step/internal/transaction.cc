#include "ampguard/step/internal/transaction.h"

#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "ampguard/base/internal/capture.h"
#include "ampguard/base/internal/device.h"

namespace ampguard::internal {

const Transaction::Captured& Transaction::capture(const Scaling& scaling) {
  Captured run{.tables = {}, .scaling = scaling, .verdict = nullptr};
  beside_capture(scaling.device, [&] {
    run.tables.send(scaling.device, tensors, groups);
    run.verdict = VerdictCell(scaling.device, kernels::Verdict{}, names, scaling.max_overflows_at_floor).for_graphs();
    run.scaling.only_if_finite = at::zeros({}, at::device(scaling.device).dtype(at::kFloat));
  });
  return captured_.emplace_back(std::move(run));
}

void Transaction::send_to_graphs(size_t group, const kernels::GroupRule& rule) {
  for (Captured& run : std::span(captured_).subspan(retired_)) run.tables.send_group(group, rule);
}

void Transaction::retire_graphs(const char* why) {
  if (!is_in_graphs()) return;
  refuse_capture(captured_.back().scaling.device, why, "Make such a change before the capture.");
  for (; retired_ < captured_.size(); ++retired_) {
    const at::Tensor& is_in_use = captured_[retired_].scaling.only_if_finite;
    keep_for_stream(is_in_use, current_stream(is_in_use.device()));
    is_in_use.fill_(NAN);
    captured_[retired_].tables.forget_arrays();
  }
  TORCH_WARN("ampguard: after ", why, ", the CUDA graphs that hold this optimizer's step skip it. Capture them again.");
}

void Transaction::retire_graphs_if_weights_moved() {
  const auto is_in_place = [](const kernels::TensorSlot& then, const kernels::TensorSlot& now) {
    return then.master == nullptr || now.master == nullptr || (then.master == now.master && then.narrow == now.narrow);
  };
  if (!is_in_graphs() || captured_.back().tables.tensors().size() != tensors.size()) return;
  if (!std::ranges::equal(captured_.back().tables.tensors(), tensors, is_in_place))
    retire_graphs("a move of the weights");
}

SharedVerdict Transaction::run(const Scaling& scaling, const std::optional<Update>& update) {
  const c10::DeviceGuard on_device(scaling.device);
  kernels::Backend& backend = backend_for(scaling.device);
  const c10::Stream stream = current_stream(scaling.device);

  retire_graphs_if_weights_moved();
  const Captured* captured = capture_on(scaling.device) != 0 ? &capture(scaling) : nullptr;
  if (captured == nullptr) tables_.send(scaling.device, tensors, groups);
  SharedVerdict verdict =
      captured != nullptr ? captured->verdict
                          : std::make_shared<const VerdictCell>(scaling.device, names, scaling.max_overflows_at_floor);
  kernels::Step step = (captured != nullptr ? captured->tables : tables_).step_on(stream);
  step.verdict = verdict->address(stream);
  step.scale = &scaling.scale->address(stream)->next;
  step.pending = scaling.pending ? &scaling.pending->address(stream)->next : nullptr;
  step.earlier = scaling.earlier ? scaling.earlier->address(stream) : nullptr;
  step.only_if_finite = address_for<float>((captured != nullptr ? captured->scaling : scaling).only_if_finite, stream);
  step.policy = scaling.policy;
  step.divisor = scaling.divisor;
  step.already_unscaled = scaling.already_unscaled;
  step.has_gradient = std::ranges::any_of(tensors, [](const auto& tensor) { return tensor.gradient != nullptr; });
  step.keeps_squares = scaling.keeps_squares;
  if (update) {
    step.progress = address_for<kernels::Progress>(update->progress, stream);
    step.max_norm = update->max_norm;
    step.max_value = static_cast<float>(update->max_value);
    step.average_take = static_cast<float>(update->average_take);
  }

  const kernels::Context context = context_for(stream);
  backend.measure(step, context);
  at::Tensor shares;
  if (update && update->share) {
    const at::Tensor mine = allocate_bytes(scaling.device, sizeof(kernels::Verdict));
    kernels::Step alone = step;
    alone.progress = nullptr;
    alone.verdict = address_for<kernels::Verdict>(mine, stream);
    backend.decide(alone, context);
    shares = update->share(mine);
    step.shares = address_for<kernels::Verdict>(shares, stream);
    step.share_count = static_cast<int64_t>(shares.nbytes() / sizeof(kernels::Verdict));
  }
  backend.decide(step, context);
  if (update) backend.commit(step, context);
  return verdict;
}

}  // namespace ampguard::internal

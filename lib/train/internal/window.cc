#include "ampguard/train/internal/window.h"

#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>

#include "ampguard/base/internal/bulk.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/state/internal/parts.h"
#include "ampguard/train/internal/peers.h"

namespace ampguard::internal {

void Window::absorb(const Tensors& parameters, double count) {
  const at::NoGradGuard no_grad;
  Tensors next = sums;  // apart, because its new tensors hold no values until the launch
  next.resize(std::max(next.size(), parameters.size()));
  Bulk bulk(count, only_if_finite);
  for (size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor gradient = std::exchange(parameters[index].mutable_grad(), at::Tensor());
    at::Tensor& sum = next[index];
    if (!gradient.defined()) continue;
    if (!sum.defined()) {
      sum = bulk.product(gradient);
    } else if (sum.is_sparse() && gradient.is_sparse()) {
      sum = rooms[index].appended(sum, bulk.product(gradient));
    } else {
      sum = bulk.add(sum.is_sparse() ? sum.to_dense() : sum, gradient);
    }
  }
  bulk.launch();
  sums = std::move(next);
  total_count += count;
}

void Window::add(const Tensors& more) {
  Tensors next = sums;
  next.resize(std::max(next.size(), more.size()));
  Bulk bulk(1, only_if_finite);
  for (size_t index = 0; index < more.size(); ++index) {
    if (more[index].defined()) next[index] = next[index].defined() ? bulk.add(next[index], more[index]) : more[index];
  }
  bulk.launch();
  sums = std::move(next);
}

void Window::hand_over(const Tensors& parameters) const {
  for (size_t index = 0; index < sums.size(); ++index) {
    if (sums[index].defined()) parameters.at(index).mutable_grad() = sums[index];
  }
}

void OpenWindow::save(const StateWriter& out) {
  out.add(Counts{{"batches", &batches}, {"spoiled_by_scale", &spoiled_by_scale}});
  out.add_weight("count", total_count);
  out.add_numbers("loss", {loss_sum, loss_count});
  const Tensors folded = peers_.fold(*this);
  for (size_t index = 0; index < folded.size(); ++index) {
    const at::Tensor& sum = folded[index];
    if (!sum.defined()) continue;
    out.add(c10::str("sum/", index), sum.is_sparse() ? unmerged_values(sum) : sum);
    if (sum.is_sparse()) out.add(c10::str("rows/", index), unmerged_indices(sum));
  }
  if (buffers_at_start) out.in("buffer").add(buffers_at_start->saved());
  for (size_t index = 0; index < kept.size(); ++index) {
    const StateWriter one = out.in(c10::str("kept/", index));
    std::vector<int64_t> devices;  // -2 for an undefined tensor, -1 for the CPU
    for (const at::Tensor& tensor : kept[index].batch) devices.push_back(tensor.defined() ? tensor.get_device() : -2);
    one.add("devices", at::tensor(devices, at::kLong));
    one.in("tensor").add(kept[index].batch);
    one.in("random").add(kept[index].random.saved());
  }
}

Part::Restore OpenWindow::check(const StateReader& in) {
  Window loaded;
  in.read({{"batches", &loaded.batches}});
  in.read_if_there({{"spoiled_by_scale", &loaded.spoiled_by_scale}});
  loaded.total_count = in.weight("count");
  if (const at::Tensor loss = in.optional("loss", {2}, at::kDouble); loss.defined())
    std::tie(loaded.loss_sum, loaded.loss_count) = std::pair(loss[0].item<double>(), loss[1].item<double>());
  for (const at::Tensor& parameter : parameters_of(setup_.optimizer)) {
    const std::string index = std::to_string(loaded.sums.size());
    const at::Tensor sum =
        in.has("rows/" + index)
            ? checked_sparse_tensor(in.any("rows/" + index), in.any("sum/" + index), parameter.sizes())
            : in.optional("sum/" + index, parameter.sizes(), wide_type(parameter.scalar_type()));
    loaded.sums.push_back(sum.defined() ? sum.to(setup_.device) : sum);
    if (sum.defined() && scale_.change_of_scale() != 1) loaded.sums.back().mul_(scale_.change_of_scale());
  }
  if (in.has("buffer/0")) loaded.buffers_at_start.emplace(setup_.model, in.in("buffer").numbered());
  while (in.has(c10::str("kept/", loaded.kept.size(), "/devices"))) {
    const StateReader one = in.in(c10::str("kept/", loaded.kept.size()));
    Batch batch;
    for (const at::Tensor& place : one.any("devices").unbind()) {
      const auto where = place.item<int64_t>();
      const at::Tensor tensor = where == -2 ? at::Tensor() : one.any(c10::str("tensor/", batch.size()));
      batch.push_back(where >= 0 ? tensor.to(setup_.device) : tensor);
    }
    loaded.kept.push_back({batch, RandomSnapshot(setup_.device, one.in("random").numbered())});
  }
  peers_.unfold(loaded);
  return [this, loaded] { static_cast<Window&>(*this) = loaded; };
}

}  // namespace ampguard::internal

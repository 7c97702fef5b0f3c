#include "ampguard/optim/internal/unscaler.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <unordered_map>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/optim/internal/gradient_state.h"
#include "kernels/tables.h"

namespace ampguard::internal {

at::Tensor stored_numbers(const at::Tensor& gradient) {
  at::Tensor values = gradient.detach();
  if (values.layout() != at::kStrided) values = values.is_sparse() ? unmerged_values(values) : values.values();
  return values.is_complex() ? at::view_as_real(values.resolve_conj()) : values;
}

at::Tensor map_numbers(const at::Tensor& gradient, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (gradient.layout() == at::kStrided || at::GradMode::is_enabled()) return change(gradient);
  at::Tensor changed = gradient.clone();
  stored_numbers(changed).copy_(change(stored_numbers(changed)));
  return changed;
}

namespace {

bool is_one_block(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && has_kernel(tensor.scalar_type()) && !tensor.is_neg() &&
         tensor.is_non_overlapping_and_dense();
}

// An UnscaleLaunch collects the work on one device.
class UnscaleLaunch {
 public:
  UnscaleLaunch(at::Device device, const at::Tensor& scale, const at::Tensor& loss)
      : stream_(current_stream(device)), scale_(scale.to(device)), loss_(loss.defined() ? loss.to(device) : loss) {}

  void add(ScaledGradient& gradient, const std::shared_ptr<LossScale>& owner) {
    const std::shared_ptr<GradientState> state = GradientState::of(gradient.leaf);
    at::Tensor& sum = gradient.leaf.mutable_grad();
    if (gradient.values.layout() != at::kStrided)
      refuse_capture(stream_.device(), "a sparse gradient", "Its number of rows changes from step to step.");
    const bool adds = state->begin_scaled_sum(sum, stream_.device(), owner);
    const bool fits = sum.defined() && sum.sizes() == gradient.values.sizes() && sum.device() == stream_.device();
    TORCH_CHECK(fits || !adds, "ampguard: a leaf is ", gradient.values.sizes(), " on ", stream_.device(),
                ", but its gradient so far is ", sum.sizes(), " on ", sum.device(), "; clear that with zero_grad()");
    const bool can_write = fits && is_one_block(sum) && !sum.requires_grad();
    if (!adds && !can_write) sum.reset();
    const bool fits_kernel = gradient.values.layout() == at::kStrided && has_kernel(gradient.values.scalar_type()) &&
                             (can_write || !adds) && !at::GradMode::is_enabled();
    fits_kernel ? queue(gradient, adds, state) : add_with_aten(gradient, adds, state);
    state->end_scaled_sum(sum);
  }

  // Launches the kernel, and returns the tensors that a CUDA graph which captures it points to.
  Tensors run() {
    const at::Device device = stream_.device();
    const c10::DeviceGuard on_device(device);
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(slots_);
    if (chunks.empty()) return {};
    at::Tensor tables;
    const auto prepare = [&] {
      for (size_t index = 0; index < slots_.size(); ++index)
        allocate_found_inf(slots_[index], states_[index]->found_inf());
      tables = upload_together(device, {std::as_bytes(std::span(slots_)), std::as_bytes(std::span(chunks))});
    };
    capture_on(device) != 0 ? beside_capture(device, prepare) : prepare();
    Tensors in_use = {tables};
    for (const auto& state : states_) record_stream(in_use.emplace_back(state->found_inf().bytes), stream_);
    const auto* start = address_for<const kernels::UnscaleSlot>(tables, stream_);
    backend_for(device).unscale({.slots = start,
                                 .chunks = reinterpret_cast<const kernels::Chunk*>(start + slots_.size()),
                                 .slot_count = static_cast<int32_t>(slots_.size()),
                                 .chunk_count = static_cast<int32_t>(chunks.size()),
                                 .scale = address_for<const float>(scale_, stream_),
                                 .loss = address_for<const float>(loss_, stream_)},
                                context_for(stream_));
    return in_use;
  }

 private:
  void allocate_found_inf(kernels::UnscaleSlot& slot, FoundInfBuffer& buffer) const {
    const auto count = static_cast<int32_t>((slot.size + kernels::kChunkSize - 1) / kernels::kChunkSize);
    const size_t bytes = count * sizeof(kernels::FoundInf);
    if (!buffer.bytes.defined() || buffer.bytes.device() != stream_.device() || buffer.bytes.nbytes() < bytes) {
      buffer = {.bytes = allocate_bytes(stream_.device(), bytes)};
    }
    slot.has_found_inf = std::exchange(buffer.count, count) == count ? 1 : 0;
    slot.found_inf = static_cast<kernels::FoundInf*>(buffer.bytes.data_ptr());
  }

  void add_slot(const at::Tensor& values, const at::Tensor& sum, bool adds,
                const std::shared_ptr<GradientState>& state) {
    if (values.numel() == 0) return;
    record_stream(in_use_.emplace_back(values), stream_);
    if (!sum.is_same(values)) record_stream(in_use_.emplace_back(sum), stream_);
    // The sum's address is taken first, because a tensor that shares its memory lazily gets its own when it is written.
    auto* const target = sum.mutable_data_ptr<float>();
    slots_.push_back({.gradient = values.const_data_ptr(),
                      .sum = target,
                      .size = values.numel(),
                      .gradient_type = kernel_type(values.scalar_type()),
                      .accumulate = static_cast<int16_t>(adds)});
    states_.push_back(state);
  }

  void queue(ScaledGradient& gradient, bool adds, const std::shared_ptr<GradientState>& state) {
    at::Tensor& sum = gradient.leaf.mutable_grad();
    at::Tensor& values = gradient.values;
    const at::Tensor& pattern = sum.defined() ? sum : gradient.leaf;
    if (!is_one_block(values) || !same_order(values, pattern)) {
      record_stream(values, stream_);
      values = at::empty_like(pattern, at::kFloat).copy_(values);
    }
    if (sum.defined()) {
      bump_version(sum);
    } else if (values.scalar_type() == at::kFloat && values.strides() == pattern.strides() && is_sole_owner(values)) {
      sum = values.is_view() ? unversioned(values) : values;
    } else {
      sum = at::empty_like(pattern, at::kFloat);
    }
    add_slot(values, sum, adds, state);
  }

  // ATen does the sum, but the kernel still records the overflow. For that it gets one number that stands for the
  // addend, and one for the earlier sum.
  void add_with_aten(const ScaledGradient& gradient, bool adds, const std::shared_ptr<GradientState>& state) {
    at::Tensor& sum = gradient.leaf.mutable_grad();
    const at::Tensor addend =
        map_numbers(widened(gradient.values), [&](const at::Tensor& numbers) { return numbers / scale_; });
    const at::Tensor is_finite_if_all_are = stored_numbers(addend).mul(0).sum().to(at::kFloat);
    const at::Tensor is_zero_if_all_are = adds ? stored_numbers(sum).ne(0).any().to(at::kFloat) : is_finite_if_all_are;
    if (sum.defined() && sum.layout() == at::kStrided && !at::GradMode::is_enabled()) {
      (adds ? sum : sum.zero_()).add_(addend);
    } else {
      sum = !adds ? addend : sum.layout() == at::kStrided ? sum + addend : addend + sum;
    }
    add_slot(is_finite_if_all_are, is_zero_if_all_are, adds, state);
  }

  c10::Stream stream_;
  at::Tensor scale_;
  at::Tensor loss_;
  std::vector<kernels::UnscaleSlot> slots_;
  std::vector<std::shared_ptr<GradientState>> states_;
  Tensors in_use_;
};

}  // namespace

void Unscaler::add(std::vector<ScaledGradient> gradients, const at::Tensor& scale, const at::Tensor& loss) {
  const std::scoped_lock lock(mutex_);
  std::unordered_map<at::Device, UnscaleLaunch> launches;
  // The launches also follow an error, because the earlier leaves hold values that only the launch makes right.
  const ScopeGuard launch_all([&] {
    for (auto& [device, launch] : launches) {
      Captured captured{.graph = {}, .in_use = launch.run()};
      if (capture_on(device) == 0) continue;
      captured.graph.add_captured(device);
      std::erase_if(captured_, [](const Captured& earlier) { return !earlier.graph.any_alive(); });
      captured_.push_back(std::move(captured));
    }
  });
  for (ScaledGradient& gradient : gradients) {
    const at::Device device = gradient.leaf.device();
    launches.try_emplace(device, device, scale, loss).first->second.add(gradient, owner_);
  }
}

}  // namespace ampguard::internal

#include "ampguard/train/internal/spike_history.h"

#include <ATen/ops/zeros.h>

#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {
namespace {

// The first row of the result has the losses, and the second the norms.
at::Tensor rows_of_history(const at::Tensor& history) {
  return history.slice(0, kernels::SpikeRule::kFields).view({2, -1});
}

}  // namespace

SpikeHistory::SpikeHistory(const TrainerContext& context)
    : options_(context.options.skip_spikes), device_(context.device) {
  if (options_) history_ = empty_history().to(device_);
}

at::Tensor SpikeHistory::empty_history() const {
  return at::zeros({kernels::SpikeRule::kFields + (2 * options_.value_or(SpikeOptions()).history)}, at::kDouble);
}

kernels::SpikeRule SpikeHistory::rule_for(double loss) const {
  if (!options_) return {};
  return {.history = address_for<double>(history_, current_stream(device_)),
          .length = options_->history,
          .deviations = options_->deviations,
          .loss = loss};
}

void SpikeHistory::save(const StateWriter& out) {
  if (!options_) return;
  const at::Tensor history = history_.cpu();
  const auto count = history[kernels::SpikeRule::kCount].item<int64_t>();
  out.add("recent", rows_of_history(history).slice(1, 0, count).clone());
  out.add("follows_a_spike", history[kernels::SpikeRule::kFollowsASpike].item<double>());
}

// The option may be switched on, off or to another length between two jobs of a run.
Part::Restore SpikeHistory::check(const StateReader& in) {
  if (!options_) {
    if (!in.deferred_tensors().is_empty()) in.report_change("it was saved with skip_spikes, which is now off");
    return [] {};
  }
  const at::Tensor history = empty_history();
  if (in.is_empty()) {
    in.report_change("it was saved without skip_spikes, whose history starts empty");
  } else {
    const at::Tensor saved = in.tensor("recent", {2, in.tensor("recent").numel() / 2}, at::kDouble);
    TORCH_CHECK_VALUE(all_finite(saved), "its history of losses and norms is not finite");
    const at::Tensor latest = saved.slice(1, -options_->history);
    rows_of_history(history).slice(1, 0, latest.size(1)).copy_(latest);
    history[kernels::SpikeRule::kCount].fill_(latest.size(1));
    history[kernels::SpikeRule::kFollowsASpike].fill_(in.number("follows_a_spike"));
  }
  return [this, loaded = history.to(device_)] { history_ = loaded; };
}

}  // namespace ampguard::internal

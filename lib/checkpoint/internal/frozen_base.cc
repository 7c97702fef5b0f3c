#include "ampguard/checkpoint/internal/frozen_base.h"

#include <torch/optim/adagrad.h>

#include "ampguard/checkpoint/internal/model_flags.h"
#include "ampguard/io/internal/frozen_hash.h"

namespace ampguard::internal {

FrozenBase::FrozenBase(const torch::nn::Module& model) : model_(model) {
  // A gradient shows that training has begun, also if the Checkpoint holds no optimizer.
  if (std::ranges::any_of(model.parameters(), [](const at::Tensor& each) { return each.grad().defined(); })) return;
  WholeWeights whole;
  for (const auto& item : model.named_parameters()) {
    if (!item->requires_grad() && item->layout() == at::kStrided && !item->is_meta())
      hashes_[item.key()] = frozen_hashes(whole.of(*item));
  }
}

bool FrozenBase::has_begun(torch::optim::Optimizer& optimizer) { return adapter_of(optimizer)->may_have_begun(); }

FrozenBase::Hashes FrozenBase::unchanged(ControlPlane& control_plane) {
  Hashes left_out;
  int64_t excess_saved = 0;
  WholeWeights whole;
  for (const auto& item : model_.named_parameters()) {
    const auto found = hashes_.find(item.key());
    // The ranks have to agree, because they gather the same tensors here and as the file is written.
    const auto on_all = [&](bool holds) { return !control_plane.on_any_rank(SyncPoint::kSave, !holds); };
    if (on_all(found != hashes_.end() && !item->requires_grad()) &&
        on_all(frozen_hash(whole.of(*item)) == found->second.front())) {
      left_out.insert(*found);
      excess_saved -= item->numel();
    } else if (!item->requires_grad()) {
      excess_saved += item->numel();
    }
  }
  if (excess_saved > 0 && control_plane.rank() == 0 && !std::exchange(has_warned_, true)) {
    TORCH_WARN(
        "ampguard: in spite of leave_out_frozen, most of the frozen weights are saved, because they may have changed "
        "in this run. Load, cast and freeze the base first, and then build the Trainer or fill the Checkpoint, before "
        "the first backward pass.");
  }
  return left_out;
}

Part::Restore FrozenBase::check(const StateReader& weights, const StateReader& flags) {
  // A file that leaves some weights out had a reason to hold the others. Any other file tells only which were trained.
  const bool leaves_some_out = std::ranges::any_of(
      model_.named_parameters().keys(), [&](const std::string& name) { return weights.has(name + kFrozenHash); });
  const std::set<std::string> untrained = leaves_some_out ? std::set<std::string>() : frozen_all_along(flags);
  Hashes kept = hashes_;
  std::erase_if(kept, [&](const auto& item) { return weights.has(item.first) && !untrained.contains(item.first); });
  return [this, kept] { hashes_ = kept; };
}

}  // namespace ampguard::internal

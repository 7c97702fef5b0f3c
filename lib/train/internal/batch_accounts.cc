// The part of BatchLoop that counts what became of each batch and window, and warns or throws about it.
#include <bit>

#include "ampguard/train/internal/batch_loop.h"

namespace ampguard::internal {
namespace {

std::string why_left_out(BatchStatus status, double loss) {
  if (status == BatchStatus::kNoLoss) return "it has no loss";
  if (status == BatchStatus::kVetoed) return "it was vetoed";
  if (status == BatchStatus::kAnomalous) return "it has a non-finite gradient even at scale 1";
  if (status == BatchStatus::kNonFiniteStatistics) return "it overflows BatchNorm's running statistics";
  return c10::str("its loss is ", loss);
}

}  // namespace

// Whatever the policy on bad batches: after 50 windows in a row, and again each time that their number doubles.
void BatchLoop::note_idleness(const StepResult& step) {
  constexpr int64_t kPatience = 50;
  const std::string left_out = std::exchange(last_left_out_, "");
  int64_t& idle = position.idle_windows;
  idle = !step.stalled() && step.applied() ? 0 : idle + 1;
  if (idle == 0) return;
  why_idle_ = step.non_finite_elements() > 0 ? c10::str("The last step was ", step, ".")
              : left_out.empty()             ? "The loss gives none of the optimizer's parameters a gradient."
                                             : "The last batch was left out: " + left_out + ".";
  if (idle % kPatience == 0 && std::has_single_bit(static_cast<uint64_t>(idle / kPatience))) {
    TORCH_WARN("ampguard: ", idle, " windows in a row have applied no step. ", why_idle_);
  }
}

// What stops one rank has to stop them all.
void BatchLoop::complain_about(const MicroBatchResults& fates, int64_t index,
                               const std::vector<std::string>& anomalies) const {
  const auto name_of = [&](MicroBatchResults::const_iterator fate) {
    return c10::str("batch ", index, fates.size() > 1 ? c10::str(" of rank ", fate - fates.begin()) : "");
  };
  const auto complaint = [&](MicroBatchResults::const_iterator fate) {
    return c10::str("ampguard: ", name_of(fate), " was left out: ", why_left_out(fate->status, fate->loss));
  };
  const BadBatchPolicy policy = setup_.options.on_bad_batch;
  if (const auto culprit = std::ranges::find_if(fates, &MicroBatchResult::is_anomalous); culprit != fates.end()) {
    throw BadBatchError(c10::str("ampguard: ", name_of(culprit), " has a non-finite gradient even at scale 1: ",
                                 anomalies.at(culprit - fates.begin())));
  }
  if (const auto culprit = std::ranges::find_if(fates, &MicroBatchResult::is_non_finite); culprit != fates.end()) {
    if (policy == BadBatchPolicy::kStop) throw BadBatchError(complaint(culprit));
    if (position.non_finite_streak >= setup_.options.max_non_finite_losses) {
      const bool by_loss = culprit->status == BatchStatus::kNonFiniteLoss;
      throw StalledError(c10::str("ampguard: ", position.non_finite_streak,
                                  by_loss ? " losses" : " losses or BatchNorm statistics",
                                  " in a row were not finite, the last in ", name_of(culprit),
                                  ". None of them was used. Look at the data, and for an overflow in "
                                  "the forward pass."));
    }
  }
  const auto mine = fates.begin() + setup_.control_plane.rank();
  if (mine->is_left_out() && policy != BadBatchPolicy::kSilent) {
    TORCH_WARN(complaint(mine));
  }
}

void BatchLoop::count(const MicroBatchResults& fates) {
  bool finite = false;
  bool non_finite = false;
  for (const MicroBatchResult& fate : fates) {
    if (fate.is_left_out()) {
      ++epoch.so_far.batches_left_out;
      last_left_out_ = why_left_out(fate.status, fate.loss);
    }
    if (fate.spoiled_by_scale) ++window.spoiled_by_scale;
    if (fate.count > 0 && !fate.spoiled_by_scale) (fate.is_non_finite() ? non_finite : finite) = true;
    if (fate.status != BatchStatus::kUsed) continue;
    const double in_epoch = fate.is_bare && epoch.bare_counts_once != 0 ? 1 : fate.weight;
    epoch.loss_sum += fate.loss * in_epoch;
    epoch.loss_count += in_epoch;
    window.loss_sum += fate.loss * fate.weight;
    window.loss_count += fate.weight;
  }
  if (position.batches_seen == 0) {
    std::vector<double> start = setup_.rates();
    for (const MicroBatchResult& fate : fates) start.push_back(fate.loss);
    position.run = static_cast<int64_t>(crc64(0, start.data(), start.size() * sizeof(double)) >> 1);
  }
  ++epoch.so_far.batches;
  ++position.batches_seen;
  if (finite) {
    position.non_finite_streak = 0;
  } else if (non_finite) {
    ++position.non_finite_streak;
  }
}

}  // namespace ampguard::internal

// This header has the model and the dirty data that the checks of none_loss_under_amp share.
#pragma once

#include "harness/case.h"
#include "harness/upstream/lightning_loop.h"
#include "harness/ways.h"

namespace ampguard::harness {

// A forward pass of this model leaves traces: it moves BatchNorm's statistics and draws random numbers.
struct DirtyData {
  DirtyData(const Run& run, bool with_dirty_batch) {
    torch::manual_seed(4956);
    model = nn::Sequential{nn::Linear(4, 16), nn::BatchNorm1d(16), nn::ReLU(), nn::Dropout(0.25), nn::Linear(16, 1)};
    model->to(run.device());
    for (int batch = 0; batch < 6; ++batch) {
      const at::Tensor rows = torch::randn({8, 4}).to(run.device());
      batches.push_back({rows, rows.sum(1, /*keepdim=*/true)});
    }
    batches[3][0][5][2] = NAN;
    if (!with_dirty_batch) batches.erase(batches.begin() + 3);
  }

  // The advice in the report's thread is to return no loss in place of a NaN.
  LossFunction training_step(bool drop_nan) {
    return [this, drop_nan](const Batch& batch) -> std::optional<Loss> {
      at::Tensor loss = torch::mse_loss(model->forward(batch[0]), batch[1]);
      if (drop_nan && loss.isnan().item<bool>()) return std::nullopt;
      return loss;
    };
  }

  nn::Sequential model;
  std::vector<Batch> batches;
};

inline std::string ending(const std::string& what, bool dirty) {
  return what + (dirty ? " with" : " without") + " the batch";
}

// The scale is low enough to see no overflow, and grows so often that a step counted for the dirty batch would show.
inline constexpr double kLowScale = 256;
inline constexpr int64_t kShortInterval = 2;

// none_loss_under_amp.cc defines this function, which adds the check of the report in the given precision.
void add_dirty_batch_check(Case& failure, const std::string& name, at::ScalarType precision, bool drop_nan,
                           Symptom symptom);

}  // namespace ampguard::harness

// Adds up the scores of one validation, and saves its result.
#pragma once

#include "ampguard/core/internal/state.h"
#include "ampguard/distributed/internal/control_plane.h"
#include "ampguard/train/validation.h"

namespace ampguard::internal {

class MetricAccumulator {
 public:
  // Scores the batches in eval mode, and leaves no trace in modes, buffers or random state.
  void score(torch::nn::Module& model, at::Device device, const Batches& batches, const ValidationFunction& function,
             bool warns);
  // Returns the means over all ranks. All ranks call this together, right after they have synchronized.
  ValidationResult reduce(ControlPlane& control_plane) const;

 private:
  void add(const Batch& batch, const std::optional<Scores>& scores, bool warns);

  std::map<std::string, std::pair<double, double>> sums_and_counts_;
  int64_t batches_ = 0;
  int64_t left_out_ = 0;
  int64_t without_scores_ = 0;
};

void save_result(ValidationResult result, const StateWriter& out);
std::optional<ValidationResult> saved_result(const StateReader& in);

}  // namespace ampguard::internal

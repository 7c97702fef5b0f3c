// Owns the recent losses and norms by which the decide kernel tells a spike. They stay on the device.
#pragma once

#include "ampguard/train/internal/trainer_context.h"

namespace ampguard::internal {

class SpikeHistory final : public Part {
 public:
  explicit SpikeHistory(const TrainerContext& context);

  // Returns the rule for a step with this loss on the current stream. Without the option it finds no spike.
  kernels::SpikeRule rule_for(double loss) const;

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  at::Tensor empty_history() const;

  std::optional<SpikeOptions> options_;
  at::Device device_;
  at::Tensor history_;
};

}  // namespace ampguard::internal

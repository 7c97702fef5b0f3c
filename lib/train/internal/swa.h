// Stochastic weight averaging (SWA) in a Trainer: the average itself, and the learning rates that go with it.
#pragma once

#include "ampguard/core/internal/snapshots.h"
#include "ampguard/train/internal/trainer_context.h"

namespace ampguard::internal {

class SwaState final : public Part {
 public:
  explicit SwaState(const TrainerContext& context)
      : model_(context.model), adapter_(*context.adapter), device_(context.device), options_(context.options.swa) {}

  const WeightAverage& average() const { return average_; }
  bool covers(int64_t epoch) const { return options_ && epoch >= options_->start_epoch; }
  bool sets_the_rates_of(int64_t epoch) const { return options_ && options_->lr && covers(epoch); }

  // Sets SWA's rates, and adds to the average the parameters that are about to move for the first time.
  void before_step(int64_t epoch);
  void end_epoch(int64_t epoch);

  // All ranks call these two together. While the average is in the model, the live weights and buffers wait in host
  // memory. They come back when training goes on, unless the program has changed the weights meanwhile.
  void put_into_model();
  void restore_live_weights(ControlPlane& control_plane);

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  struct Live {
    NamedTensors weights;
    BufferSnapshot buffers;
  };

  // A parameter that has been frozen all along is its own average, and is left out.
  NamedTensors averaged_parameters() const;
  void add_new_parameters();

  torch::nn::Module& model_;
  OptimizerAdapter& adapter_;
  at::Device device_;
  std::optional<SwaOptions> options_;
  WeightAverage average_;
  std::vector<double> initial_rates_;
  // These parameters were being trained when the average last looked for new ones.
  std::vector<const void*> trained_;
  std::optional<Live> live_;
};

}  // namespace ampguard::internal

// Stochastic weight averaging: the average, and the rates that go with it.
#pragma once

#include "ampguard/checkpoint/internal/parts.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/optim/weight_average.h"

namespace ampguard::internal {

class SwaState final : public Part {
 public:
  SwaState(torch::nn::Module& model, OptimizerAdapter& adapter, at::Device device,
           const std::optional<SwaOptions>& options)
      : model_(model), adapter_(adapter), device_(device), options_(options) {}

  const WeightAverage& average() const { return average_; }
  bool covers(int64_t epoch) const { return options_ && epoch >= options_->start_epoch; }
  bool sets_the_rates_of(int64_t epoch) const { return options_ && options_->lr && covers(epoch); }

  // It sets the rates, and takes in the parameters that are about to move for the first time.
  void before_step(int64_t epoch);
  void end_epoch(int64_t epoch);

  // These two are collective. The live weights and buffers wait in host memory for the run to go on, and come back
  // unless the program has changed the weights meanwhile.
  void put_into_model();
  void go_on_training(ControlPlane& control_plane);

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  struct Live {
    NamedTensors weights;
    BufferSnapshot buffers;
  };

  // A parameter that has been frozen all along is its own average, and is left out.
  NamedTensors members() const;
  void take_in_new_parameters();

  torch::nn::Module& model_;
  OptimizerAdapter& adapter_;
  at::Device device_;
  std::optional<SwaOptions> options_;
  WeightAverage average_;
  std::vector<double> initial_rates_;
  std::vector<const void*> trained_;  // when the average last took any in
  std::optional<Live> live_;
};

}  // namespace ampguard::internal

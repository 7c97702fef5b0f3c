// WeightAverage keeps a running average of weights, in fp32 or wider. swa_learning_rate() gives the learning rate that
// goes with stochastic weight averaging.
//
//   ampguard::WeightAverage average;
//   average.update(optimizer.master_weights());  // after each epoch, say
//   optimizer.load_weights(average.weights());   // at the end; then refresh_batch_norm()
//
// The Trainer does all of this given SwaOptions. For an EMA of every step, Optimizer::enable_ema() is cheaper.
#pragma once

#include <cstdint>
#include <optional>

#include "ampguard/core/types.h"

namespace ampguard {

class WeightAverage {
 public:
  // With no decay all updates count equally. With a decay, the first update copies the weights and each later one moves
  // the average by 1 - decay.
  explicit WeightAverage(std::optional<double> decay = std::nullopt);

  // Every update must have the same names and shapes.
  void update(const NamedTensors& weights);

  // The weights are empty before the first update.
  const NamedTensors& weights() const { return average_; }
  int64_t count() const { return count_; }

  // Goes on from an earlier weights() and count().
  void load_state(const NamedTensors& weights, int64_t count);

 private:
  std::optional<double> decay_;
  NamedTensors average_;
  int64_t count_ = 0;
};

enum class Annealing { kCosine, kLinear };

struct SwaOptions {
  int64_t start_epoch = 0;  // This is the first epoch, counted from 0, whose final weights are averaged.
  // From start_epoch on, each group's rate anneals to `lr` and the scheduler rests. If `lr` is unset, rates are left
  // alone.
  std::optional<double> lr = std::nullopt;
  int64_t anneal_epochs = 10;
  Annealing annealing = Annealing::kCosine;
};

// Returns the rate `epochs` epochs after averaging began at `initial_lr`.
double swa_learning_rate(const SwaOptions& options, double initial_lr, int64_t epochs);

}  // namespace ampguard

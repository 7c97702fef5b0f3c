// The Trainer's state. train/trainer.cc takes it through batches and windows, and train/epochs.cc through epochs.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "ampguard/internal/window.h"
#include "ampguard/train/trainer.h"

namespace ampguard {

struct Trainer::Impl {
  Impl(torch::nn::Module& trained, torch::optim::Optimizer& stepper, LossFunction loss, const TrainerOptions& given);

  // The loss function under autocast, with its ways of saying "no loss" made one.
  std::optional<Loss> evaluate(const Batch& batch) const;
  BatchResult run_micro_batch(const Batch& batch);
  void complain_about(const BatchResult& result);
  StepResult close_window();
  void announce(const StepResult& step) const;

  bool averaging() const { return options.swa && epoch.epoch >= options.swa->start_epoch; }
  bool scheduled_by(ScheduleBy unit) const {
    return options.scheduler != nullptr && options.schedule_by == unit && !(averaging() && options.swa->lr);
  }
  void begin_epoch();
  EpochResult end_epoch();
  void finish_averaging(const Batches& batches);

  torch::nn::Module& model;
  torch::optim::Optimizer& optimizer;
  LossFunction loss_function;
  TrainerOptions options;
  at::Device device;
  GradScaler scaler;

  internal::Window window;
  int64_t batches_seen = 0;
  int64_t applied_steps = 0;
  int64_t non_finite_streak = 0;

  EpochResult epoch;  // the one under way
  double epoch_loss_sum = 0;
  int64_t epoch_count = 0;

  WeightAverage average;
  std::vector<double> rates_before_averaging;
};

}  // namespace ampguard

// The golden runs of this folder share this recipe. Their reference curves come from the same recipe in PyTorch, in
// fp32 and with no break.
#pragma once

#include "harness/case.h"

namespace ampguard::harness {

// The numbers lie in [-1, 1). Integer arithmetic makes them the same in every version of LibTorch and of PyTorch.
inline at::Tensor scattered(at::IntArrayRef sizes, int64_t salt) {
  const at::Tensor index = torch::arange(c10::multiply_integers(sizes)) + (salt * 7919);
  const at::Tensor mixed =
      (index.square().remainder(1000003) * index.remainder(9973) + index * 104729).remainder(65521);
  return (mixed.to(at::kDouble) / 32760.5 - 1).to(at::kFloat).reshape(sizes);
}

// Gains of normalisations start near 1, and all else near 0.
inline void initialise(nn::Module& model) {
  const torch::NoGradGuard no_grad;
  for (int64_t salt = 0; const auto& parameter : model.named_parameters()) {
    const at::Tensor values = scattered(parameter->sizes(), ++salt);
    const double inputs = static_cast<double>(values[0].numel());
    parameter->copy_(values.dim() > 1 ? values / std::sqrt(inputs)
                                      : values * 0.1 + (parameter.key().ends_with("weight") ? 1 : 0));
  }
}

inline constexpr int64_t kGoldenSteps = 40;
inline constexpr int64_t kGoldenWindow = 3;

// A Model has loss(batch) and a static batch(index). The run is stopped inside its middle window.
template <class Model, class MakeOptimizer>
void train_and_resume(Run& run, const MakeOptimizer& optimizer_for, TrainerOptions options,
                      at::ScalarType weights = at::kFloat) {
  constexpr int64_t kKilledAt = (kGoldenSteps / 2 * kGoldenWindow) + 1;
  for (const bool resumed : {false, true}) {
    Model model;
    if (!resumed) initialise(model);
    model.to(run.device());
    auto optimizer = optimizer_for(model);
    cast_weights(model, weights);
    WarmupCosine schedule(optimizer, {.warmup = 4, .steps = kGoldenSteps});
    options.accumulate = kGoldenWindow;
    options.scheduler = &schedule;
    Trainer trainer =
        trainer_for(run, model, optimizer, [&](const Batch& batch) { return model.loss(batch); }, options);
    if (resumed) trainer.load(run.path("checkpoint"));
    for (int64_t index = resumed ? kKilledAt : 0; index < (resumed ? kGoldenSteps * kGoldenWindow : kKilledAt);
         ++index) {
      Batch batch = Model::batch(index);
      for (at::Tensor& tensor : batch) tensor = tensor.to(run.device());
      trainer.train_batch(batch);
    }
    if (!resumed) trainer.save(run.path("checkpoint"));
  }
}

// Under fp16 the scale starts too high and grows quickly, and a window that overflows is tried again, so that the run
// loses no data.
template <class Model, class OptimizerType, class Options>
void train_and_resume(Run& run, const Options& options) {
  const GradScalerOptions scaler = {.init_scale = 0x1p20, .growth_interval = 8};
  train_and_resume<Model>(run, [&](Model& model) { return OptimizerType(model.named_parameters(), options); },
                          {.precision = at::kHalf, .scaler = scaler, .retry_overflow = true});
}

// Batches differ in size, so that their weights in a window matter.
inline int64_t rows_of_batch(int64_t index) { return 4 + (index % 4); }

}  // namespace ampguard::harness

#include "cases/golden/recipe.h"

namespace ampguard::harness {
namespace {

// Predicts the running mean of its first input.
struct RunningMean : nn::Module {
  static Batch batch(int64_t index) {
    const at::Tensor inputs = scattered({6, rows_of_batch(index), 4}, 100 + index);
    return {inputs, inputs.select(2, 0).cumsum(0) / torch::arange(1, 7).unsqueeze(1)};
  }
  Loss loss(const Batch& batch) {
    const at::Tensor outputs = head(std::get<0>(lstm(batch[0]))).squeeze(2);
    return {torch::mse_loss(outputs.to(at::kFloat), batch[1]), batch[1].numel()};
  }

  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(4, 16).num_layers(2)));
  nn::Linear head = register_module("head", nn::Linear(16, 1));
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report.symptom = "A two-layer LSTM under fp16 with Adam no longer trains as it did.";
  add_golden_run(failure, "fp16", [](Run& run) {
    train_and_resume<RunningMean, Adam>(run, AdamOptions{.lr = 0.02, .weight_decay = 1e-4, .amsgrad = true});
  });
}

}  // namespace ampguard::harness

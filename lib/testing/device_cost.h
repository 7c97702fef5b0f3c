// The tests of a Trainer's waits and launches share this model and these counts.
#pragma once

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>

#include "ampguard/ampguard.h"

namespace ampguard::testing {

struct Blocks : torch::nn::Module {
  Blocks(int count, at::Device device) {
    torch::manual_seed(3);
    for (int block = 0; block < count; ++block) {
      layers->push_back(torch::nn::Linear(3, 3));
      layers->push_back(torch::nn::BatchNorm1d(3));
    }
    to(device);
  }
  // The second tensor is a factor on the loss, and the third one on its gradient alone.
  Loss loss(const Batch& batch) {
    const Gathered weights(*layers);
    const at::Tensor input = batch[0].to(parameters().front().scalar_type());
    // A variance that overflows normalises to zeros or, on a GPU, perhaps to NaN. The loss is finite either way.
    const at::Tensor mean = layers->forward(input).to(at::kFloat).nan_to_num().cos().mean() * batch[1];
    if (mean.requires_grad())
      mean.register_hook([factor = batch[2]](const at::Tensor& gradient) { return gradient * factor; });
    return {mean, batch[0].size(0)};
  }
  LossFunction loss_function() {
    return [this](const Batch& batch) { return loss(batch); };
  }
  // This layout is that of a convolution's weights with channels last.
  void transpose_in_memory() {
    for (const at::Tensor& weight : parameters()) {
      if (weight.dim() == 2) weight.set_data(weight.detach().t().contiguous().t());
    }
  }

  torch::nn::Sequential layers = register_module("layers", torch::nn::Sequential());
};

inline Batch batch_of(at::Device device, int64_t rows = 3, double spread = 1, double on_loss = 1,
                      double on_gradient = 1) {
  return {(torch::randn({rows, 3}) * spread).to(device), torch::full({}, on_loss, device),
          torch::full({}, on_gradient, device)};
}

inline std::unique_ptr<torch::optim::Optimizer> optimizer_for(torch::nn::Module& model, bool stock) {
  if (stock) return std::make_unique<torch::optim::Adam>(model.parameters(), 0.01);
  return std::make_unique<Adam>(model.named_parameters(), AdamOptions{.lr = 0.01, .max_grad_norm = 1});
}

// This torch::optim optimizer launches nothing in its step, so that whatever is counted is the Trainer's.
struct Idle : torch::optim::SGD {
  explicit Idle(const torch::nn::Module& model) : SGD(model.parameters(), 1) {}
  at::Tensor step(LossClosure /*closure*/) override { return {}; }
};

inline int64_t count_of(int64_t (*counter)(), const std::function<void()>& work) {
  const int64_t before = counter();
  work();
  return counter() - before;
}

// The cost is that of a new Trainer with windows of two batches. The first window makes the state, and is not counted.
inline int64_t count_of_second_window(int64_t (*counter)(), Trainer& trainer, const Batch& batch) {
  const auto window = [&] {
    for (int index = 0; index < 2; ++index) trainer.train_batch(batch);
  };
  window();
  return count_of(counter, window);
}

}  // namespace ampguard::testing

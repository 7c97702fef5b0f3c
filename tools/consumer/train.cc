// A program of someone else's: it trains a small LSTM in fp16, and fails unless the loss falls.
#include <ampguard/ampguard.h>
#include <torch/nn/modules/rnn.h>

#include <iostream>

int main() {
  torch::manual_seed(1);
  const torch::Device device = torch::kCPU;
  torch::nn::LSTM model(2, 8);
  const torch::Tensor x = torch::randn({5, 16, 2});
  const torch::Tensor y = x.sum(2, /*keepdim=*/true).tanh().expand({5, 16, 8}) / 2;

  ampguard::GradScaler scaler(device, {.init_scale = 65536, .growth_interval = 2000});
  ampguard::AdamW optimizer(model->named_parameters(), {.lr = 3e-2, .weight_decay = 0.01, .max_grad_norm = 1.0});
  double first = 0;
  double last = 0;
  for (int iteration = 0; iteration < 100; ++iteration) {
    optimizer.zero_grad();
    torch::Tensor loss;
    {
      const ampguard::Autocast fp16(device, torch::kHalf);
      loss = torch::mse_loss(std::get<0>(model->forward(x)), y);
    }
    scaler.scale(loss).backward();
    const ampguard::StepResult step = scaler.step(optimizer);
    scaler.update();
    if (!step.applied()) std::cerr << step << ", scale " << scaler.get_scale() << '\n';
    (iteration == 0 ? first : last) = loss.item<double>();
  }
  std::cout << "loss " << first << " -> " << last << '\n';
  return last < first / 10 ? 0 : 1;
}

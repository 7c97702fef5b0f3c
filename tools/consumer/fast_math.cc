// A program of someone else's that is built with -ffast-math. It fails if inf or NaN gets past one of the checks.
#include <ampguard/ampguard.h>
#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include <bit>
#include <cmath>
#include <iostream>

// An unoptimised program that calls these gives the linker copies of them that see nothing.
const std::array<bool (*)(double), 2> kBlindCopies = {std::isfinite, std::isnan};

namespace {

// The weight after one step on a gradient of `bad`, and one on a gradient of 1.
double after_a_plain_loop(const torch::Tensor& weight, torch::optim::Optimizer& optimizer, const torch::Tensor& bad) {
  ampguard::GradScaler scaler(torch::kCPU, {.init_scale = 4});
  for (const torch::Tensor& slope : {bad, torch::ones({})}) {
    optimizer.zero_grad();
    scaler.scale((weight * slope).sum()).backward();
    scaler.step(optimizer);
    scaler.update();
  }
  return weight.mean().item<double>();
}

// The same for a loss of `bad` whose gradient is finite.
double after_a_trainer(const torch::Tensor& weight, torch::optim::Optimizer& optimizer, const torch::Tensor& bad) {
  torch::nn::Module model;
  ampguard::Trainer trainer(model, optimizer, [&](const ampguard::Batch& batch) { return weight.sum() + batch[0]; },
                            {.on_bad_batch = ampguard::BadBatchPolicy::kSilent});
  trainer.train_batch({bad});
  const bool is_used = trainer.train_batch({torch::ones({})}).status == ampguard::BatchStatus::kUsed;
  return is_used && trainer.applied_steps() == 1 ? weight.mean().item<double>() : 0;
}

}  // namespace

int main(int argc, char** /*argv*/) {
  int failures = kBlindCopies.at(argc - 1)(1) ? 0 : 1;
  // These are the bits of inf and NaN, which this file's compiler would be free to fold away.
  for (const int bits : {0x7F800000, 0x7FC00000}) {
    const torch::Tensor bad = torch::full({}, bits, torch::kInt).view(torch::kFloat);
    for (const auto train : {after_a_plain_loop, after_a_trainer}) {
      const torch::Tensor first = torch::zeros({100}, torch::requires_grad());
      const torch::Tensor second = torch::zeros({100}, torch::requires_grad());
      ampguard::SGD ours({{"weight", first}}, {.lr = 1});
      torch::optim::SGD libtorchs({second}, 1);
      for (const double weight : {train(first, ours, bad), train(second, libtorchs, bad)}) {
        if (std::bit_cast<uint64_t>(weight) != std::bit_cast<uint64_t>(-1.0)) ++failures;
      }
    }
  }
  std::cout << failures << " of the checks failed under -ffast-math\n";
  return failures == 0 ? 0 : 1;
}

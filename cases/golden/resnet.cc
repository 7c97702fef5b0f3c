#include "cases/golden/recipe.h"

namespace ampguard::harness {
namespace {

// A stem and one residual block. It learns which channel of an image is the brightest.
// Its activation is smooth: at ReLU's kink, a rounding switches a whole gradient on or off.
struct Brightest : nn::Module {
  static Batch batch(int64_t index) {
    const int64_t rows = rows_of_batch(index);
    const at::Tensor brightness = scattered({rows, 3}, 1000 + index);
    return {scattered({rows, 3, 6, 6}, 100 + index) + brightness.view({rows, 3, 1, 1}), brightness.argmax(1)};
  }
  Loss loss(const Batch& batch) {
    const at::Tensor features = torch::silu(stem->forward(batch[0]));
    const at::Tensor summed = torch::silu(features + second->forward(torch::silu(first->forward(features))));
    return {nn::functional::cross_entropy(head(summed.mean({2, 3})), batch[1]), batch[1].numel()};
  }

  static nn::Sequential convolution(int64_t channels) {
    return nn::Sequential(nn::Conv2d(nn::Conv2dOptions(channels, 8, 3).padding(1).bias(false)), nn::BatchNorm2d(8));
  }
  nn::Sequential stem = register_module("stem", convolution(3));
  nn::Sequential first = register_module("first", convolution(8));
  nn::Sequential second = register_module("second", convolution(8));
  nn::Linear head = register_module("head", nn::Linear(8, 3));
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report.symptom = "A small ResNet under fp16 with SGD and Nesterov momentum no longer trains as it did.";
  add_golden_run(failure, "fp16", [](Run& run) {
    train_and_resume<Brightest, SGD>(run,
                                     SGDOptions{.lr = 0.05, .momentum = 0.9, .weight_decay = 5e-4, .nesterov = true});
  });
}

}  // namespace ampguard::harness

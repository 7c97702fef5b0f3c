// This header has a ResNet that classifies a camera's frames and predicts how far the vehicle turns, and seven failures
// that are planted in it.
#pragma once

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

#include <limits>
#include <vector>

#include "ampguard/testing/planted_failure.h"

namespace ampguard::testing {
namespace planted_resnet {

enum class Fault {
  kNone,
  kInfinitePixel,   // The batch has a -inf.
  kHugePixel,       // BatchNorm's variance overflows, while its output stays finite.
  kNegativePixel,   // Gamma correction takes a root of a pixel that resizing has left below 0.
  kStandingStill,   // The predicted turn is exact, and acos has no slope at 1.
  kRepeatedFrame,   // Two rows have a distance of 0, where the root has no slope.
  kOccludedFrame,   // A rare branch overwrites a tensor that backward needs.
  kNothingLabeled,  // Cross entropy ignores every row, and takes the mean of none.
};

constexpr int64_t kRows = 6;
constexpr int64_t kBadRow = 3;
constexpr int64_t kSide = 8;
constexpr int64_t kColors = 3;
constexpr int64_t kWidth = 8;
constexpr int64_t kClasses = 5;
constexpr int64_t kUnlabeled = -100;

struct GammaCorrection : torch::nn::Module {
  at::Tensor forward(const at::Tensor& images) const { return images.pow(exponent); }

  double exponent = 1 / 2.2;
};

struct ConvNorm : torch::nn::Module {
  ConvNorm(int64_t inputs, int64_t outputs, int64_t side, int64_t stride)
      : conv(register_module(
            "conv", torch::nn::Conv2d(
                        torch::nn::Conv2dOptions(inputs, outputs, side).stride(stride).padding(side / 2).bias(false)))),
        norm(register_module("norm", torch::nn::BatchNorm2d(outputs))) {}

  at::Tensor forward(const at::Tensor& x) { return norm(conv(x)); }

  torch::nn::Conv2d conv;
  torch::nn::BatchNorm2d norm;
};

// A block with a stride of 2 also doubles the channels.
struct Block : torch::nn::Module {
  Block(int64_t inputs, int64_t stride)
      : first(register_module("first", std::make_shared<ConvNorm>(inputs, inputs * stride, 3, stride))),
        second(register_module("second", std::make_shared<ConvNorm>(inputs * stride, inputs * stride, 3, 1))) {
    if (stride > 1) {
      shortcut = register_module("shortcut", std::make_shared<ConvNorm>(inputs, inputs * stride, 1, stride));
    }
  }

  at::Tensor forward(const at::Tensor& x) const {
    at::Tensor y = second->forward(first->forward(x).relu_());
    y += shortcut ? shortcut->forward(x) : x;
    return y.relu();
  }

  std::shared_ptr<ConvNorm> first;
  std::shared_ptr<ConvNorm> second;
  std::shared_ptr<ConvNorm> shortcut;
};

// This term of the loss pushes the rows' features apart.
struct Repulsion : torch::nn::Module {
  explicit Repulsion(Fault planted) : fault(planted) {}

  at::Tensor forward(const at::Tensor& features) const {
    // The diagonal is moved away from 0, because each row equals itself.
    const at::Tensor squares = (features.unsqueeze(0) - features.unsqueeze(1)).square().sum(-1) +
                               torch::eye(features.size(0), features.options());
    return (-(fault == Fault::kRepeatedFrame ? squares : squares + 1e-6).sqrt()).exp().mean();
  }

  Fault fault;
};

struct ResNet : torch::nn::Module {
  struct Output {
    at::Tensor logits;
    at::Tensor curvatures;
    at::Tensor crowding;
  };

  ResNet(Fault planted, bool with_gamma) : fault(planted) {
    if (with_gamma) gamma = register_module("gamma", std::make_shared<GammaCorrection>());
    blocks->push_back(std::make_shared<Block>(kWidth, 1));
    blocks->push_back(std::make_shared<Block>(kWidth, 2));
  }

  Output forward(const at::Tensor& images, const at::Tensor& is_occluded) {
    const bool trusts_pixels =
        fault == Fault::kInfinitePixel || fault == Fault::kHugePixel || fault == Fault::kNegativePixel;
    at::Tensor x = trusts_pixels ? images : images.clamp(0, 1);
    if (gamma) x = gamma->forward(x);
    x = blocks->at<Block>(0).forward(stem->forward(x).relu());
    if (is_occluded.any().item<bool>()) {
      const at::Tensor lower_half = torch::arange(x.size(2), is_occluded.options().dtype(at::kLong)) >= x.size(2) / 2;
      const at::Tensor hidden = is_occluded.view({-1, 1, 1, 1}) & lower_half.unsqueeze(1);
      x = fault == Fault::kOccludedFrame ? x.masked_fill_(hidden, 0) : x.masked_fill(hidden, 0);
    }
    const at::Tensor features = blocks->at<Block>(1).forward(x).to(at::kFloat).mean({2, 3});
    return {.logits = classifier(dropout(features)).to(at::kFloat),
            .curvatures = 0.5 * steering(features).to(at::kFloat).squeeze(1).tanh(),
            .crowding = repulsion->forward(features)};
  }

  Fault fault;
  std::shared_ptr<GammaCorrection> gamma;
  std::shared_ptr<ConvNorm> stem = register_module("stem", std::make_shared<ConvNorm>(kColors, kWidth, 3, 1));
  torch::nn::ModuleList blocks = register_module("blocks", torch::nn::ModuleList());
  torch::nn::Dropout dropout = register_module("dropout", torch::nn::Dropout(0.1));
  torch::nn::Linear classifier = register_module("classifier", torch::nn::Linear(2 * kWidth, kClasses));
  torch::nn::Linear steering = register_module("steering", torch::nn::Linear(2 * kWidth, 1));
  std::shared_ptr<Repulsion> repulsion = register_module("repulsion", std::make_shared<Repulsion>(fault));
};

inline PlantedModel build(Fault planted, bool mended) {
  const auto model = std::make_shared<ResNet>(mended ? Fault::kNone : planted, planted == Fault::kNegativePixel);
  return {model, [model](const Batch& batch) -> Loss {
            const ResNet::Output output = model->forward(batch[0], batch[4]);
            const at::Tensor& labels = batch[1];
            const at::Tensor class_loss = model->fault == Fault::kNothingLabeled
                                              ? at::cross_entropy_loss(output.logits, labels)
                                              : at::cross_entropy_loss(output.logits, labels, {}, at::Reduction::Sum) /
                                                    (labels != kUnlabeled).sum().clamp_min(1);
            // The arc cosine of the cosine is the error of an angle, whichever way round is shorter.
            const at::Tensor cosine = (output.curvatures * batch[2] - batch[3]).cos();
            const at::Tensor turn_error =
                (model->fault == Fault::kStandingStill ? cosine : cosine.clamp(-0.9999, 0.9999)).acos();
            return class_loss + turn_error.mean() + 0.1 * output.crowding;
          }};
}

// A batch has images, labels, the distances driven, the turns, and a flag for each occluded image. A healthy turn is at
// least 0.5 away from any that the model can predict.
inline Batch draw_batch(Fault planted, bool is_bad) {
  at::Tensor images = torch::rand({kRows, kColors, kSide, kSide});
  at::Tensor labels = torch::randint(kClasses, {kRows}, at::kLong);
  at::Tensor distances = torch::empty({kRows}).uniform_(0.5, 1);
  at::Tensor turns = torch::empty({kRows}).uniform_(1, 2);
  at::Tensor is_occluded = torch::zeros({kRows}, at::kBool);
  labels[0] = kUnlabeled;

  const Fault fault = is_bad ? planted : Fault::kNone;
  const at::Tensor pixel = images[kBadRow][1][kSide / 2][kSide / 2];
  if (fault == Fault::kInfinitePixel) pixel.fill_(-std::numeric_limits<float>::infinity());
  if (fault == Fault::kHugePixel) pixel.fill_(1e25);
  if (fault == Fault::kNegativePixel) pixel.fill_(-0.02);
  if (fault == Fault::kStandingStill) {
    distances[kBadRow] = 0;
    turns[kBadRow] = 0;
  }
  if (fault == Fault::kRepeatedFrame) images[kBadRow].copy_(images[1]);
  if (fault == Fault::kOccludedFrame) is_occluded[kBadRow] = true;
  if (fault == Fault::kNothingLabeled) labels.fill_(kUnlabeled);
  return {images, labels, distances, turns, is_occluded};
}

}  // namespace planted_resnet

inline std::vector<PlantedFailure> resnet_failures() {
  using enum planted_resnet::Fault;
  using enum FailureKind;
  const auto plant = [](std::string name, planted_resnet::Fault fault, at::ScalarType precision, FailureKind kind,
                        Cause cause, std::string operation, std::string module, int64_t rows = 1) {
    return PlantedFailure{.name = std::move(name),
                          .build = [fault](bool mended) { return planted_resnet::build(fault, mended); },
                          .batch = [fault](bool is_bad) { return planted_resnet::draw_batch(fault, is_bad); },
                          .precision = precision,
                          .kind = kind,
                          .cause = cause,
                          .operation = std::move(operation),
                          .module = std::move(module),
                          .rows = rows};
  };
  return {
      plant("infinity_in_input", kInfinitePixel, at::kHalf, kNonFiniteLoss, Cause::kBadInput, "aten::conv2d",
            "stem.conv"),
      plant("variance_overflow", kHugePixel, at::kFloat, kNonFiniteStatistics, Cause::kModelFault, "aten::batch_norm",
            "stem.norm"),
      plant("power_of_negative", kNegativePixel, at::kBFloat16, kNonFiniteLoss, Cause::kModelFault, "aten::pow",
            "gamma"),
      plant("acos_at_one", kStandingStill, at::kHalf, kNonFiniteGradient, Cause::kModelFault, "AcosBackward0", ""),
      plant("root_of_zero", kRepeatedFrame, at::kFloat, kNonFiniteGradient, Cause::kModelFault, "SqrtBackward0",
            "repulsion", 2),
      plant("overwritten_in_place", kOccludedFrame, at::kFloat, kException, Cause::kException, "ReluBackward0",
            "blocks.0"),
      plant("all_labels_ignored", kNothingLabeled, at::kFloat, kNonFiniteLoss, Cause::kModelFault,
            "aten::cross_entropy_loss", ""),
  };
}

}  // namespace ampguard::testing

#include "ampguard/core/internal/modules.h"

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/rnn.h>

#include "ampguard/core/batch_norm_like.h"

namespace ampguard::internal {

std::vector<torch::nn::Module*> all_modules(torch::nn::Module& model) {
  std::vector<torch::nn::Module*> modules = {&model};
  for (const auto& module : model.modules(/*include_self=*/false)) modules.push_back(module.get());
  return modules;
}

NamedTensors named_state(const torch::nn::Module& model) {
  NamedTensors state = model.named_parameters();
  for (const auto& item : model.named_buffers()) state.insert(item.key(), *item);
  return state;
}

at::Device device_among(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && tensor.is_cuda()) return tensor.device();
  }
  return at::kCPU;
}

torch::nn::BatchNormOptions* batch_norm_options(torch::nn::Module& module) {
  if (auto* norm = module.as<torch::nn::BatchNorm1d>()) return &norm->options;
  if (auto* norm = module.as<torch::nn::BatchNorm2d>()) return &norm->options;
  if (auto* norm = module.as<torch::nn::BatchNorm3d>()) return &norm->options;
  auto* like = dynamic_cast<BatchNormLike*>(&module);
  return like != nullptr ? &like->batch_norm_options() : nullptr;
}

Tensors running_variances(torch::nn::Module& model) {
  Tensors variances;
  for (torch::nn::Module* module : all_modules(model)) {
    if (batch_norm_options(*module) == nullptr) continue;
    const auto buffers = module->named_buffers(/*recurse=*/false);
    if (const at::Tensor* variance = buffers.find("running_var")) variances.push_back(*variance);
  }
  return variances;
}

void flatten_rnns(torch::nn::Module& model) {
  for (torch::nn::Module* module : all_modules(model)) {
    if (auto* lstm = module->as<torch::nn::LSTM>()) lstm->flatten_parameters();
    if (auto* gru = module->as<torch::nn::GRU>()) gru->flatten_parameters();
    if (auto* rnn = module->as<torch::nn::RNN>()) rnn->flatten_parameters();
  }
}

}  // namespace ampguard::internal

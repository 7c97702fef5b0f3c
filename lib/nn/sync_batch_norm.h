// SyncBatchNorm is BatchNorm over the rows of all ranks, for inputs of two or more axes with the channels on axis 1.
//
//   ampguard::SyncBatchNorm norm(torch::nn::BatchNormOptions(64), ranks);
//
// Inside a Trainer the statistics are over the ranks that reach the layer with finite inputs, so a rank may leave its
// batch out at any point, or have none. Anywhere else every rank has to call the layer in training mode, and run
// backward through it. With null for `ranks`, and in eval mode, it is LibTorch's BatchNorm. Its parameters and buffers
// have the same names as that one's.
#pragma once

#include <torch/nn/modules/batchnorm.h>

#include "ampguard/core/batch_norm_like.h"

namespace ampguard {

class Ranks;

class SyncBatchNormImpl : public torch::nn::BatchNormImplBase<1, SyncBatchNormImpl>, public BatchNormLike {
 public:
  SyncBatchNormImpl(const torch::nn::BatchNormOptions& given, std::shared_ptr<Ranks> ranks);

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a module's forward is not virtual
  at::Tensor forward(const at::Tensor& input);

  torch::nn::BatchNormOptions& batch_norm_options() override { return options; }
  const std::shared_ptr<Ranks>& ranks() const { return ranks_; }
  // The ranks tell their layers apart by this number. A Trainer numbers the layers of its model.
  void set_number(int64_t number) { number_ = number; }

 protected:
  void _check_input_dim(const at::Tensor& input) override { check_shape(input); }

 private:
  void check_shape(const at::Tensor& input) const;
  void track(const at::Tensor& mean, const at::Tensor& variance, double count);

  std::shared_ptr<Ranks> ranks_;
  int64_t number_ = 0;
};
TORCH_MODULE(SyncBatchNorm);

namespace internal {
// Numbers the model's SyncBatchNorm layers in the order of its modules, and returns them.
std::vector<SyncBatchNormImpl*> number_sync_batch_norms(torch::nn::Module& model);
}  // namespace internal

}  // namespace ampguard

// The library's public API as fixed arms call it, with each step recorded. None of this checks, clips or rolls back.
#pragma once

#include <torch/optim/optimizer.h>

#include "ampguard/nn/data_parallel.h"
#include "harness/models.h"

namespace ampguard::harness {

// One iteration with no scaler: zero_grad, backward and step. With LibTorch's optimizers it serves reported arms too.
void plain_step(Run& run, torch::optim::Optimizer& optimizer, const at::Tensor& loss);

// One iteration of a hand-written loop: zero_grad, scaled backward, step and update.
StepResult scaled_step(Run& run, GradScaler& scaler, torch::optim::Optimizer& optimizer, const at::Tensor& loss);

// A Trainer that records its steps, keeps quiet about bad batches, and is on the run's ranks unless given others.
Trainer trainer_for(Run& run, torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss,
                    TrainerOptions options = {});

// One epoch of such a Trainer. Returns its steps.
std::vector<StepResult> train(Run& run, Scripted& model, torch::optim::Optimizer& optimizer,
                              const std::vector<Batch>& batches, TrainerOptions options = {});

// DataParallel over `count` clones of `model`. `forward` is given the clone.
using ReplicaForward = std::function<Tensors(torch::nn::Module&, const Tensors&)>;
DataParallel replicas_of(const Run& run, torch::nn::Module& model, int64_t count, const ReplicaForward& forward,
                         const DataParallelOptions& options = {});

// The forward of a replica that is a layer with one input and one output.
template <class Layer>
Tensors forward_of(torch::nn::Module& replica, const Tensors& inputs) {
  return {replica.as<Layer>()->forward(inputs.at(0))};
}

// "steps", "first_moment" and "second_moment" of the first parameter, for LibTorch's Adam or for ours.
NamedTensors adam_state(torch::optim::Optimizer& optimizer);

}  // namespace ampguard::harness

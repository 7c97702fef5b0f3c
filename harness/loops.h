// These helpers call the library's public API as fixed arms do, and record each step. None of them checks, clips or
// rolls back anything by itself.
#pragma once

#include <torch/optim/optimizer.h>

#include "ampguard/nn/data_parallel.h"
#include "ampguard/optim/optimizers.h"
#include "harness/models.h"

namespace ampguard::harness {

// A stock optimizer is one of torch::optim's, as opposed to one of ours.
bool is_stock(const torch::optim::Optimizer& optimizer);

// plain_step() runs zero_grad, backward and step, with no scaler. With a stock optimizer it serves reported arms too.
void plain_step(Run& run, torch::optim::Optimizer& optimizer, const at::Tensor& loss);

// scaled_step() runs one iteration of a hand-written loop: zero_grad, scaled backward, step and update.
StepResult scaled_step(Run& run, GradScaler& scaler, torch::optim::Optimizer& optimizer, const at::Tensor& loss);

// An arm that calls step() by itself records that step with this function.
void record_last_step(Run& run, const Optimizer& optimizer);

// This Trainer records its steps, keeps quiet about bad batches, and is on the Run's ranks unless it is given others.
Trainer trainer_for(Run& run, torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss,
                    TrainerOptions options = {});

// train() runs one epoch of such a Trainer, and returns its steps.
std::vector<StepResult> train(Run& run, Scripted& model, torch::optim::Optimizer& optimizer,
                              const std::vector<Batch>& batches, TrainerOptions options = {});

// replicas_of() makes a DataParallel over `count` clones of `model`. `forward` is given the clone.
using ReplicaForward = std::function<Tensors(torch::nn::Module&, const Tensors&)>;
DataParallel replicas_of(const Run& run, torch::nn::Module& model, int64_t count, const ReplicaForward& forward,
                         const DataParallelOptions& options = {});

// This is the ReplicaForward for a replica that is a layer with one input and one output.
template <class Layer>
Tensors forward_of(torch::nn::Module& replica, const Tensors& inputs) {
  return {replica.as<Layer>()->forward(inputs.at(0))};
}

// The result has the "steps", "first_moment" and "second_moment" of the first parameter, in LibTorch's Adam or ours.
NamedTensors adam_state(torch::optim::Optimizer& optimizer);

}  // namespace ampguard::harness

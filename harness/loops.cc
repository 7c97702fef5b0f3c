#include "harness/loops.h"

#include <torch/optim/adam.h>

#include <utility>

#include "ampguard/optim/optimizers.h"

namespace ampguard::harness {

bool is_stock(const torch::optim::Optimizer& optimizer) {
  return dynamic_cast<const Optimizer*>(&optimizer) == nullptr;
}

void plain_step(Run& run, torch::optim::Optimizer& optimizer, const at::Tensor& loss) {
  optimizer.zero_grad();
  loss.backward();
  optimizer.step();
  const auto* ours = dynamic_cast<const Optimizer*>(&optimizer);
  run.record({.loss = loss.item<double>(),
              .applied = ours == nullptr || ours->last_step().applied(),
              .stock_optimizer = ours == nullptr});
}

void record_last_step(Run& run, const Optimizer& optimizer) {
  const StepResult step = optimizer.last_step();
  run.record({.loss = std::nullopt, .scale = step.scale(), .applied = step.applied()});
}

StepResult scaled_step(Run& run, GradScaler& scaler, torch::optim::Optimizer& optimizer, const at::Tensor& loss) {
  optimizer.zero_grad();
  scaler.scale(loss).backward();
  StepResult step = scaler.step(optimizer);
  scaler.update();
  run.record({.loss = loss.item<double>(),
              .scale = step.scale(),
              .applied = step.applied(),
              .grad_norm = step.grad_norm(),
              .stock_optimizer = is_stock(optimizer)});
  return step;
}

Trainer trainer_for(Run& run, torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss,
                    TrainerOptions options) {
  const Callbacks recorder = run.recorder(is_stock(optimizer));
  const Callbacks own = options.callbacks;
  options.callbacks.on_step = [=](const StepResult& step) {
    recorder.on_step(step);
    if (own.on_step) own.on_step(step);
  };
  if (options.on_bad_batch == BadBatchPolicy::kWarn) options.on_bad_batch = BadBatchPolicy::kSilent;
  if (!options.ranks) options.ranks = run.ranks();
  return {model, optimizer, std::move(loss), options};
}

std::vector<StepResult> train(Run& run, Scripted& model, torch::optim::Optimizer& optimizer,
                              const std::vector<Batch>& batches, TrainerOptions options) {
  std::vector<StepResult> steps;
  options.callbacks.on_step = [&steps, own = options.callbacks.on_step](const StepResult& step) {
    steps.push_back(step);
    if (own) own(step);
  };
  trainer_for(run, model, optimizer, model.loss_function(), options).fit(batches);
  return steps;
}

DataParallel replicas_of(const Run& run, torch::nn::Module& model, int64_t count, const ReplicaForward& forward,
                         const DataParallelOptions& options) {
  const auto factory = [&] {
    const std::shared_ptr<torch::nn::Module> clone = model.clone();
    return Replica{clone, [clone, forward](const Tensors& inputs) { return forward(*clone, inputs); }};
  };
  return {model, factory, run.devices(count), options};
}

NamedTensors adam_state(torch::optim::Optimizer& optimizer) {
  const at::Tensor& parameter = optimizer.param_groups().at(0).params().at(0);
  const at::Tensor zeros = at::zeros(parameter.sizes());
  NamedTensors state = {{"steps", at::scalar_tensor(0)}, {"first_moment", zeros}, {"second_moment", zeros}};
  if (const auto* ours = dynamic_cast<const Optimizer*>(&optimizer)) {
    const std::string prefix = "parameter/" + ours->master_weights().front().key() + "/";
    const NamedTensors saved = ours->state_dict();
    state["steps"] = saved[prefix + "counts"][0];
    for (const char* moment : {"first_moment", "second_moment"}) {
      if (saved.contains(prefix + moment)) state[moment] = saved[prefix + moment];
    }
  } else if (const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
             found != optimizer.state().end()) {
    const auto& stock = dynamic_cast<const torch::optim::AdamParamState&>(*found->second);
    state["steps"] = at::scalar_tensor(stock.step());
    state["first_moment"] = stock.exp_avg();
    state["second_moment"] = stock.exp_avg_sq();
  }
  return state;
}

}  // namespace ampguard::harness

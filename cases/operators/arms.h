// The cases of this family each call one operator on a narrow tensor, and these functions give them their arms. A
// reported arm stays on the CPU whatever the back end, because a GPU's kernel has other faults or none.
#pragma once

#include "harness/case.h"

namespace ampguard::harness {

using Operation = std::function<at::Tensor(const at::Tensor&)>;

// The arms observe "result", which is `operation` of the CPU tensor `input`.
inline void add_arms_for_result(Check& check, const at::Tensor& input, const Operation& operation) {
  check.reported = [=](Run& run) { run.observe("result", operation(input)); };
  check.fixed = [=](Run& run) {
    const at::Tensor on_device = input.to(run.device());
    Scripted model(run, {0});
    SGD optimizer(model.named_parameters(), {.lr = 1});
    const auto loss = [&](const Batch& /*batch*/) {
      run.observe("result", operation(on_device));
      return model.loss({1});
    };
    trainer_for(run, model, optimizer, loss).train_batch({});
  };
  check.also.push_back({.name = "under autocast", .arm = [=](Run& run) {
                          const Autocast autocast(run.device(), input.scalar_type());
                          run.observe("result", operation(input.to(run.device())));
                        }});
}

// The arms observe "gradient", which is that of the sum of `operation` by a bf16 weight of `size` zeros.
inline void add_arms_for_gradient(Check& check, int64_t size, const Operation& operation) {
  const auto loss_of = [=](const at::Tensor& weight) { return operation(weight).to(at::kFloat).sum(); };
  const auto in_the_trainer = [=](Run& run, const TrainerOptions& options) {
    Scripted model(run, Values(size), at::kBFloat16);
    SGD optimizer(model.named_parameters(), {.lr = 1});
    const auto loss = [&](const Batch& /*batch*/) { return loss_of(model.w); };
    trainer_for(run, model, optimizer, loss, options).train_batch({});
    run.observe("gradient", -model.w);
  };
  check.reported = [=](Run& run) {
    const at::Tensor weight = torch::zeros({size}, at::kBFloat16).requires_grad_();
    loss_of(weight).backward();
    run.observe("gradient", weight.grad());
  };
  check.fixed = [=](Run& run) { in_the_trainer(run, {}); };
  check.also.push_back(
      {.name = "under autocast", .arm = [=](Run& run) { in_the_trainer(run, {.precision = at::kBFloat16}); }});
}

}  // namespace ampguard::harness

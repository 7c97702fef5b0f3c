#include "harness/case.h"

namespace ampguard::harness {
namespace {

// How stage 3 of ZeRO sizes its buffer for one parameter: by the largest of each group, and then the largest of those.
at::Tensor buffer_for(const torch::optim::Optimizer& optimizer) {
  int64_t largest = 0;
  for (const auto& group : optimizer.param_groups()) {
    std::vector<int64_t> sizes;
    for (const at::Tensor& parameter : group.params()) sizes.push_back(parameter.numel());
    largest = std::max(largest, at::tensor(sizes, at::kLong).max().item<int64_t>());
  }
  return at::empty({largest});
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/deepspeedai/DeepSpeed/pull/4277",
                    .symptom = "Sharded training cannot start if one of the optimizer's parameter groups is empty.",
                    .cause = "Setting up the shards takes a maximum over each group's parameters."};
  // A model with no biases leaves the usual group without weight decay empty.
  const Tensors biases;

  Check& check = failure.add("an_empty_group_is_passed_over", Recipe::kModelled);
  check.no_witness = "DeepSpeed's stage 3 needed a GPU when this was reported";
  check.ranks = 2;
  check.expect = [](Expect& expect) { expect.values("weights", {-0.5, 1.5}, {.absolute = 1e-5}); };
  check.reported = [=](Run& run) {
    const Scripted model(run, {1, 1});
    torch::optim::AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(1).weight_decay(0.5));
    optimizer.add_param_group(
        {biases, std::make_unique<torch::optim::AdamWOptions>(torch::optim::AdamWOptions(1).weight_decay(0))});
    buffer_for(optimizer);
    plain_step(run, optimizer, model.loss({1, -1}));
    run.observe("weights", model.w);
  };
  check.symptom = {.error = "max(): Expected reduction dim"};
  check.fixed = [=](Run& run) {
    Scripted model(run, {1, 1});
    AdamW optimizer(model.named_parameters(), {.lr = 1, .weight_decay = 0.5});
    optimizer.add_group(biases, {.weight_decay = 0});
    train(run, model, optimizer, {gradient({1, -1})}, {.sharded = true});
    run.observe("weights", model.w);
  };
}

}  // namespace ampguard::harness

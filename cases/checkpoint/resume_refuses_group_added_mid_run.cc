#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/Lightning-AI/pytorch-lightning/issues/6891",
                    .symptom = "A fine-tuning run that has added a parameter group cannot be resumed.",
                    .cause = "The new job's optimizer does not have that group yet, and the load demands it."};
  // The backbone joins the optimizer at rate 0.5 after epoch 0. One job runs epochs 0 and 1, and another runs 2 and 3.
  const auto scenario = [](Run& run, const auto& job) {
    for (const int64_t first_epoch : {0, 2}) {
      const nn::Linear head = scalar_layer(run, 0);
      const nn::Linear backbone = scalar_layer(run, 0);
      nn::Sequential model(head, backbone);
      job(model, head->weight, backbone->weight, first_epoch);
      if (first_epoch > 0) run.observe("weights", torch::cat(model->parameters()));
    }
  };

  Check& check = failure.add("the_group_comes_back_with_its_rate", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("weights", {-4, -1.5}); };
  check.reported = [=](Run& run) {
    scenario(run, [&](nn::Sequential& model, const at::Tensor& head, const at::Tensor& backbone, int64_t first_epoch) {
      torch::optim::SGD optimizer(Tensors{head}, 1);
      if (first_epoch > 0) {
        torch::load(model, run.path("model"));
        torch::load(optimizer, run.path("optimizer"));
      }
      for (const int64_t epoch : {first_epoch, first_epoch + 1}) {
        plain_step(run, optimizer, (head + backbone).sum());
        if (epoch == 0) optimizer.add_param_group({{backbone}, std::make_unique<torch::optim::SGDOptions>(0.5)});
      }
      torch::save(model, run.path("model"));
      torch::save(optimizer, run.path("optimizer"));
    });
  };
  check.symptom = {.error = "different number of parameter groups"};
  const auto with_a_trainer = [=](Run& run, const LoadOptions& allowed) {
    scenario(run, [&](nn::Sequential& model, const at::Tensor& head, const at::Tensor& backbone, int64_t first_epoch) {
      SGD optimizer(NamedTensors{{"head", head}}, {.lr = 1});
      const auto on_epoch = [&](const EpochResult& result) {
        if (result.epoch == 0) optimizer.add_group({{"backbone", backbone}}, {.lr = 0.5});
      };
      const auto loss = [&](const Batch&) { return (head + backbone).sum(); };
      Trainer trainer = trainer_for(run, *model, optimizer, loss, {.callbacks = {.on_epoch = on_epoch}});
      if (first_epoch > 0) trainer.load(run.path("run"), allowed);
      trainer.fit(std::vector<Batch>(1), {.epochs = first_epoch + 2, .save_to = run.path("run")});
    });
  };
  check.fixed = [=](Run& run) { with_a_trainer(run, {.other_groups = true}); };
  check.also.push_back({.name = "the report's own calls",
                        .arm = [=](Run& run) { with_a_trainer(run, {}); },
                        .refusal = "load it with other_groups"});
}

}  // namespace ampguard::harness

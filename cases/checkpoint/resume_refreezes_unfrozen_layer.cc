#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/Lightning-AI/pytorch-lightning/issues/21901",
                    .symptom = "A backbone that had been unfrozen is frozen again after a resume, and never trains.",
                    .cause = "The set-up freezes it in every job, and the load does not restore requires_grad."};
  // The backbone is unfrozen after epoch 0. One job runs epochs 0 and 1, and another runs 2 and 3.
  struct Net : nn::Module {
    explicit Net(const Run& run)
        : head(register_parameter("head", run.tensor({0}))),
          backbone(register_parameter("backbone", run.tensor({0}), /*requires_grad=*/false)) {}
    at::Tensor loss() const { return (head + backbone).sum(); }
    void end_epoch(int64_t epoch) const {
      if (epoch == 0) backbone.set_requires_grad(true);
    }
    at::Tensor head;
    at::Tensor backbone;
  };
  const auto scenario = [](Run& run, const auto& job) {
    job(std::make_shared<Net>(run), /*first_epoch=*/0);
    const auto net = std::make_shared<Net>(run);
    job(net, /*first_epoch=*/2);
    run.observe("head", net->head);
    run.observe("backbone", net->backbone);
  };

  Check& check = failure.add("the_backbone_goes_on_training", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.values("head", {-4});
    expect.values("backbone", {-3});
  };
  check.reported = [=](Run& run) {
    scenario(run, [&](std::shared_ptr<Net> net, int64_t first_epoch) {
      if (first_epoch > 0) torch::load(net, run.path("run"));
      torch::optim::SGD optimizer(net->parameters(), 1);
      for (const int64_t epoch : {first_epoch, first_epoch + 1}) {
        plain_step(run, optimizer, net->loss());
        net->end_epoch(epoch);
      }
      torch::save(net, run.path("run"));
    });
  };
  check.symptom = {.violates = {"backbone"}, .shows = [](Expect& shown) { shown.values("backbone", {-1}); }};
  const auto with_a_trainer = [=](Run& run, bool joins_late, const LoadOptions& allowed) {
    scenario(run, [&](const std::shared_ptr<Net>& net, int64_t first_epoch) {
      SGD optimizer(joins_late ? NamedTensors{{"head", net->head}} : net->named_parameters(), {.lr = 1});
      const auto on_epoch = [&](const EpochResult& result) {
        net->end_epoch(result.epoch);
        if (joins_late && result.epoch == 0) optimizer.add_group({{"backbone", net->backbone}});
      };
      Trainer trainer = trainer_for(run, *net, optimizer, [&](const Batch&) { return net->loss(); },
                                    {.callbacks = {.on_epoch = on_epoch}});
      if (first_epoch > 0) trainer.load(run.path("run"), allowed);
      trainer.fit(std::vector<Batch>(1), {.epochs = first_epoch + 2, .save_to = run.path("run")});
    });
  };
  check.fixed = [=](Run& run) { with_a_trainer(run, /*joins_late=*/false, {}); };
  check.also.push_back({.name = "the report's own calls",
                        .arm = [=](Run& run) { with_a_trainer(run, /*joins_late=*/true, {}); },
                        .refusal = "load it with other_groups"});
  check.also.push_back({.name = "a load that adds the backbone's group",
                        .arm = [=](Run& run) { with_a_trainer(run, /*joins_late=*/true, {.other_groups = true}); }});
}

}  // namespace ampguard::harness

#include "harness/case.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/12603",
      .symptom = "A parameter that is assigned to a model after it was wrapped differs between the ranks.",
      .cause = "The wrapper learns of parameters only when it is built."};
  // It comes after the wrapper is built, with another start and another gradient on each rank.
  const auto add_head = [](const Run& run, Scripted& model) {
    return model.register_module("head", std::make_shared<Scripted>(run, Values{run.rank() == 0 ? 8.0 : 16.0}));
  };
  const auto loss = [](const Run& run, const Scripted& model) {
    const Values own = {run.rank() == 0 ? 1.0 : 3.0};
    return model.loss(own) + model.named_children()["head"]->as<Scripted>()->loss(own);
  };
  const auto observe = [](Run& run, const Scripted& model) {
    run.observe("early weight", model.w);
    run.observe("late weight", model.named_parameters()["head.w"]);
  };

  Check& check = failure.add("it_is_broadcast_and_reduced_too", Recipe::kModelled);
  check.ranks = 2;
  check.expect = [](Expect& expect) {
    expect.values("early weight", {-2});
    expect.values("late weight", {8 - 2});
  };
  check.reported = [=](Run& run) {
    Scripted model(run, {0});
    torch::optim::SGD optimizer(model.parameters(), 1);
    const Tensors known_to_the_wrapper = model.parameters();
    optimizer.add_param_group(add_head(run, model)->parameters());
    loss(run, model).backward();
    upstream::average_gradients(run, known_to_the_wrapper);
    optimizer.step();
    observe(run, model);
  };
  check.symptom = {.violates = {"late weight"}};
  check.fixed = [=](Run& run) {
    Scripted model(run, {0});
    SGD optimizer(model.named_parameters(), {.lr = 1});
    Trainer trainer = trainer_for(run, model, optimizer, [&](const Batch&) { return loss(run, model); });
    optimizer.add_group(add_head(run, model)->named_parameters(), {}, "head.");
    trainer.train_batch({});
    observe(run, model);
  };
}

}  // namespace ampguard::harness

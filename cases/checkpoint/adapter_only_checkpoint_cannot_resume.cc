#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/Lightning-AI/pytorch-lightning/issues/19281",
      .symptom = "A run cannot be resumed from a checkpoint that leaves out the frozen base model to save space.",
      .cause = "The load demands every one of the model's weights."};
  // Each of two jobs builds the frozen base anew, takes a step on the adapter, and saves all but the base.
  const auto scenario = [](Run& run, const auto& job) {
    for (const bool resumed : {false, true}) {
      const nn::Linear base = scalar_layer(run, 3);
      base->weight.set_requires_grad(false);
      const nn::Linear adapter = scalar_layer(run, 0);
      nn::Sequential model({{"base", base}, {"adapter", adapter}});
      job(model, adapter, resumed);
      if (resumed) run.observe("weights", torch::cat(model->parameters()));
    }
  };

  Check& check = failure.add("the_base_stays_as_it_was_built", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("weights", {3, -6}); };
  check.reported = [=](Run& run) {
    scenario(run, [&](nn::Sequential& model, const nn::Linear& adapter, bool resumed) {
      if (resumed) torch::load(model, run.path("run"));
      torch::optim::SGD optimizer(adapter->parameters(), 1);
      plain_step(run, optimizer, model->forward(column(run, {1})).sum());
      torch::save(nn::Sequential({{"adapter", adapter}}), run.path("run"));
    });
  };
  check.symptom = {.error = "No such serialized submodule: 'base'"};
  const auto with_a_trainer = [=](Run& run, const LoadOptions& allowed) {
    scenario(run, [&](nn::Sequential& model, const nn::Linear& adapter, bool resumed) {
      SGD optimizer(adapter->named_parameters(), {.lr = 1});
      Trainer trainer =
          trainer_for(run, *model, optimizer, [&](const Batch& batch) { return model->forward(batch[0]).sum(); });
      if (resumed) trainer.load(run.path("run"), allowed);
      trainer.train_batch({column(run, {1})});
      trainer.save(run.path("run"));
      NamedTensors saved = read_checkpoint(run.path("run"));
      saved.erase("model/base.weight");
      write_checkpoint(run.path("run"), saved);
    });
  };
  check.fixed = [=](Run& run) { with_a_trainer(run, {.other_groups = true}); };
  check.also.push_back(
      {.name = "the report's own calls", .arm = [=](Run& run) { with_a_trainer(run, {}); }, .refusal = "base.weight"});
}

}  // namespace ampguard::harness

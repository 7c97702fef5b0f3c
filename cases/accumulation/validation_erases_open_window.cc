#include "harness/case.h"
#include "harness/upstream/lightning_loop.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/Lightning-AI/pytorch-lightning/pull/18710",
                    .symptom = "A validation in the middle of a window loses the gradients accumulated so far.",
                    .cause = "Validation begins by dropping all gradients, to save memory."};
  // The window has three micro-batches, whose gradients are their inputs. A validation follows the second.
  static constexpr int64_t kValidateAfter = 2;
  using Fit = std::function<void(Run&, nn::Module&, const LossFunction&, const std::vector<Batch>&)>;
  const auto with = [](const Fit& fit) -> Arm {
    return [=](Run& run) {
      nn::Linear model = scalar_layer(run, 0);
      const auto loss = [&](const Batch& batch) { return model(batch[0]).sum(); };
      fit(run, *model, loss, {{column(run, {6})}, {column(run, {3})}, {column(run, {3})}});
      run.observe("weight", model->weight);
    };
  };

  Check& check = failure.add("every_micro_batch_counts", Recipe::kModelled);
  check.expect = [](Expect& expect) { expect.values("weight", {-4}, {.relative = 1e-6}); };
  check.reported = with([](Run& run, nn::Module& model, const LossFunction& loss, const std::vector<Batch>& window) {
    torch::optim::SGD optimizer(model.parameters(), 1);
    std::optional<upstream::LightningLoop> loop;
    int64_t seen = 0;
    const auto validate = [&] {
      if (++seen == kValidateAfter) loop.value().validate(window[0]);
    };
    const upstream::LightningOptions options{.precision = at::kFloat, .accumulate = 3, .after_backward = validate};
    loop.emplace(run, optimizer, loss, options).train_epoch(window);
  });
  check.symptom = {.violates = {"weight"},
                   .shows = [](Expect& shown) { shown.values("weight", {-1}, {.relative = 1e-6}); }};
  check.fixed = with([](Run& run, nn::Module& model, const LossFunction& loss, const std::vector<Batch>& window) {
    SGD optimizer(model.named_parameters(), {.lr = 1});
    Trainer trainer = trainer_for(run, model, optimizer, loss, {.accumulate = 3});
    for (const Batch& batch : window) {
      if (trainer.train_batch(batch).index + 1 == kValidateAfter) trainer.validate(std::vector<Batch>{window[0]});
    }
  });
}

}  // namespace ampguard::harness

#include "cases/muon/matrices.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/deepspeedai/DeepSpeed/issues/8443",
      .symptom = "With sharded parameters, accumulating the same rows over more micro-batches changes Muon's step.",
      .cause = "The momentum and the orthogonalization are part of the reduction, which runs for each micro-batch."};
  // The mean over both micro-batches and both ranks has the diagonal 2, 3.
  const auto window = [](const Run& run) {
    const double own = run.rank() == 0 ? 1 : -1;
    return std::vector<Batch>{gradient({4 + own, 0, 0, 0}), gradient({0, 0, 0, 6 + own})};
  };

  Check& check = failure.add("a_window_is_one_update", Recipe::kModelled);
  check.ranks = 2;
  check.expect = [](Expect& expect) {
    expect.values("momentum", {1, 0, 0, 1.5});
    expect.values("weight", diagonal_matrix(exact_step({2, 3}), 2), kIterationInBf16);
    expect.same_on_all_ranks("weight");
  };
  check.reported = [=](Run& run) {
    Matrix model(run, {2, 2});
    const at::Tensor momentum = at::zeros_like(model.w);
    const at::Tensor accumulated = at::zeros_like(model.w);
    for (const Batch& batch : window(run)) {
      model.zero_grad();
      (scripted_loss({model.w}, batch) / 2).backward();
      upstream::average_gradients(run, {model.w});
      accumulated.add_(deepspeed_update(model.w.grad(), momentum, 0.5));
    }
    run.observe("momentum", momentum);
    run.observe("weight", model.w - accumulated);
  };
  check.symptom = {.violates = {"momentum", "weight"},
                   .shows = [](Expect& shown) { shown.values("momentum", {0.5, 0, 0, 1.5}); }};
  check.fixed = [=](Run& run) {
    Matrix model(run, {2, 2});
    Muon optimizer(model.named_parameters(), {.lr = 1, .momentum = 0.5});
    Trainer trainer = trainer_for(run, model, optimizer, model.loss_function(),
                                  {.accumulate = 2, .sharded = true, .wrapped = {&model}});
    trainer.fit(window(run));
    run.observe("momentum", momentum_of(optimizer));
    run.observe("weight", trainer.weights(Weights::kLive)["w"]);
  };
}

}  // namespace ampguard::harness

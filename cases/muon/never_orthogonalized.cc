#include "cases/muon/matrices.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/deepspeedai/DeepSpeed/pull/8442",
                    .symptom = "A run that asks for Muon and for no sharding trains with plain SGD, and says nothing.",
                    .cause = "Only the sharding wrappers orthogonalize, and the optimizer takes it that one has."};
  const Values diagonal = {2, 3};
  const Values elements = diagonal_matrix(diagonal, 2);

  Check& check = failure.add("the_update_is_orthogonalized", Recipe::kModelled);
  check.expect = [=](Expect& expect) {
    expect.values("weight", diagonal_matrix(exact_step(diagonal), 2), kIterationInBf16);
  };
  check.reported = [=](Run& run) {
    // Without a wrapper that calls deepspeed_update(), all that is left of DeepSpeed's Muon is this subtraction.
    const Matrix model(run, {2, 2});
    torch::optim::SGD optimizer(model.parameters(), 1);
    plain_step(run, optimizer, model.loss_of(elements));
    run.observe("weight", model.w);
  };
  check.symptom = {.violates = {"weight"}, .shows = [](Expect& shown) { shown.values("weight", {-2, 0, 0, -3}); }};
  // In the report each type of weight takes another way to the optimizer, and none of them orthogonalizes.
  const auto in_a_trainer = [=](at::ScalarType type, const TrainerOptions& options = {}) {
    return [=](Run& run) {
      Matrix model(run, {2, 2}, type);
      Muon optimizer(model.named_parameters(), {.lr = 1});
      train(run, model, optimizer, {gradient(elements)}, options);
      run.observe("weight", model.w);
    };
  };
  check.fixed = in_a_trainer(at::kFloat);
  check.also.push_back({.name = "bf16 weights", .arm = in_a_trainer(at::kBFloat16)});
  check.also.push_back(
      {.name = "fp16 weights", .arm = in_a_trainer(at::kHalf, {.scaler = GradScalerOptions{.init_scale = 1024}})});
  const auto by_hand = [=](Run& run) {
    const Matrix model(run, {2, 2});
    Muon optimizer(model.named_parameters(), {.lr = 1});
    plain_step(run, optimizer, model.loss_of(elements));
    run.observe("weight", model.w);
  };
  check.also.push_back({.name = "the optimizer alone", .arm = by_hand});
}

}  // namespace ampguard::harness

#include "harness/case.h"

namespace ampguard::harness {
namespace {

constexpr int64_t kClasses = 16;

// The weights are the logits at each of 32 x 1024 places. Terms of ln 16 add up to 90852, and fp16 ends at 65504.
at::Tensor loss_of(const Scripted& model) {
  const at::Tensor logits = model.w.view({1, kClasses, 1}).expand({32, kClasses, 1024});
  return nn::functional::cross_entropy(logits, torch::zeros({32, 1024}, logits.options().dtype(at::kLong)));
}

void in_the_trainer(Run& run, const TrainerOptions& options) {
  Scripted model(run, Values(kClasses), at::kHalf);
  SGD optimizer(model.named_parameters(), {.lr = 1});
  const auto loss = [&](const Batch& /*batch*/) { return loss_of(model); };
  Trainer trainer = trainer_for(run, model, optimizer, loss, options);
  run.observe("loss", trainer.train_batch({}).loss.value());
  run.observe("weights", model.w);
}

template <class Sgd>
void with_no_autocast(Run& run) {
  const Scripted model(run, Values(kClasses), at::kHalf);
  Sgd optimizer(model.parameters(), {1.0});
  const at::Tensor loss = loss_of(model);
  plain_step(run, optimizer, loss);
  run.observe("loss", loss);
  run.observe("weights", model.w);
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/85791",
                    .symptom = "The mean cross-entropy of many fp16 logits is inf, though every term is small.",
                    .cause = "The terms are summed in fp16, and only then divided by their number."};

  // The sum is inside LibTorch's operator, so the one cure is to run that in fp32, as any autocast does. What the
  // library adds is that fp16 training comes with autocast, and that a run without it is stopped.
  Check& check = failure.add("the_mean_is_finite", Recipe::kStock);
  check.expect = [](Expect& expect) {
    Values weights(kClasses, -1.0 / kClasses);
    weights[0] += 1;
    expect.equal("loss", std::log(kClasses), {.absolute = 2e-3});
    expect.values("weights", weights, {.absolute = 2e-3});
  };
  check.reported = with_no_autocast<torch::optim::SGD>;
  check.symptom = {.violates = {"loss"}, .shows = [](Expect& shown) { shown.equal("loss", INFINITY); }};
  check.fixed = [](Run& run) { in_the_trainer(run, {.precision = at::kHalf}); };
  check.also.push_back({.name = "a Trainer with no autocast",
                        .arm = [](Run& run) { in_the_trainer(run, {.max_non_finite_losses = 1}); },
                        .refusal = "an overflow in the forward pass"});
  check.also.push_back(
      {.name = "the report's own calls", .arm = with_no_autocast<SGD>, .refusal = "with no loss scale"});
}

}  // namespace ampguard::harness

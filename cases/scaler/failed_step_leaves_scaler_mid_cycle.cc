#include "harness/case.h"
#include "harness/upstream/python_scaler.h"

namespace ampguard::harness {
namespace {

struct OutOfMemoryOnce : torch::optim::SGD {
  using SGD::SGD;

  at::Tensor step(LossClosure closure) override {
    if (!std::exchange(has_failed, true)) throw std::bad_alloc();
    return SGD::step(closure);
  }

  bool has_failed = false;
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/mosaicml/composer/pull/1999",
                    .symptom = "When a batch is tried again after memory ran out, the scaler refuses to unscale.",
                    .cause = "It still remembers the calls of the iteration that was cut short."};
  const auto with_a_retry = [](Run& run, const Scripted& model, const std::function<void()>& attempt) {
    run.observe("ran out of memory", throws<std::bad_alloc>(attempt));
    attempt();
    run.observe("weight", model.w);
  };
  const auto by_hand = [=](Run& run, auto scaler) {
    const Scripted model(run, {0});
    OutOfMemoryOnce optimizer(model.parameters(), 1);
    with_a_retry(run, model, [&] {
      optimizer.zero_grad();
      scaler.scale(model.loss({1})).backward();
      scaler.unscale(optimizer);
      scaler.step(optimizer);
      scaler.update();
    });
  };

  Check& check = failure.add("the_retry_takes_the_step", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("ran out of memory", 1);
    expect.values("weight", {-1});
  };
  check.reported = [=](Run& run) { by_hand(run, upstream::PythonScaler(run)); };
  check.symptom = {.error = "unscale_() has already been called"};
  check.fixed = [=](Run& run) {
    Scripted model(run, {0});
    OutOfMemoryOnce optimizer(model.parameters(), 1);
    Trainer trainer = trainer_for(run, model, optimizer, model.loss_function(), {.precision = at::kHalf});
    with_a_retry(run, model, [&] { trainer.train_batch(gradient({1})); });
  };
  check.also.push_back({.name = "the report's own calls",
                        .arm = [=](Run& run) { by_hand(run, GradScaler(run.device())); },
                        .refusal = "backward() after unscale()"});
}

}  // namespace ampguard::harness

#include "harness/case.h"
#include "harness/upstream/python_scaler.h"

namespace ampguard::harness {
namespace {

constexpr int kBatches = 200;

// Any error ends the run, but only one that points at the loss scale tells the user why.
void until_an_error(Run& run, const Scripted& model, const std::function<void()>& one_batch) {
  int batches = 0;
  std::string error;
  try {
    while (batches < kBatches) {
      ++batches;
      one_batch();
    }
  } catch (const std::exception& thrown) {
    error = thrown.what();
  }
  run.observe("batches tried", batches);
  run.observe("an error names the loss scale", error.find("loss scale") != std::string::npos);
  run.observe("weight", model.w);
}

template <class Sgd, class Scaler>
void loop_of_ones_own(Run& run, Scaler scaler, [[maybe_unused]] bool reads_the_result) {
  const Scripted model(run, {1});
  Sgd optimizer(model.parameters(), {0.1});
  until_an_error(run, model, [&] {
    optimizer.zero_grad();
    const at::Tensor loss = model.loss({NAN});
    scaler.scale(loss).backward();
    [[maybe_unused]] const auto result = scaler.step(optimizer);
    scaler.update();
    if constexpr (std::is_same_v<Scaler, GradScaler>) {
      if (reads_the_result) run.record(loss, result);
    }
  });
  run.observe("scale", scaler.get_scale());
}

void in_the_trainer(Run& run) {
  Scripted model(run, {1});
  SGD optimizer(model.named_parameters(), {.lr = 0.1});
  // Not trainer_for(), whose recorder would read each step's result on the Trainer's behalf.
  Trainer trainer(model, optimizer, model.loss_function(), {.precision = at::kHalf});
  until_an_error(run, model, [&] { trainer.train_batch(gradient({NAN})); });
  run.observe("scale", trainer.scaler().get_scale());
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/deepspeedai/DeepSpeed/issues/1599",
                    .symptom = "With the scale at its floor, a run skips every step and never stops.",
                    .cause = "An overflow that no lower scale can cure counts as one more routine skip."};
  // Every option is at its default, as for a user who does not expect this.
  Check& check = failure.add("an_error_ends_the_run", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.below("batches tried", kBatches);
    expect.equal("an error names the loss scale", 1);
    expect.equal("scale", 1);
    expect.values("weight", {1});
  };
  check.reported = [](Run& run) {
    loop_of_ones_own<torch::optim::SGD>(run, upstream::PythonScaler(run, {.min_scale = 1}), /*reads_the_result=*/false);
  };
  check.symptom = {.violates = {"batches tried", "an error names the loss scale"}};
  const auto with_our_scaler = [](bool reads_the_result) {
    return [=](Run& run) { loop_of_ones_own<SGD>(run, GradScaler(run.device()), reads_the_result); };
  };
  check.fixed = with_our_scaler(/*reads_the_result=*/true);
  check.also.push_back({.name = "the Trainer", .arm = in_the_trainer});
  check.also.push_back({.name = "the report's own calls", .arm = with_our_scaler(/*reads_the_result=*/false)});
  const auto with_stock_sgd = [](Run& run) {
    loop_of_ones_own<torch::optim::SGD>(run, GradScaler(run.device()), /*reads_the_result=*/false);
  };
  check.also.push_back({.name = "the same, with LibTorch's optimizer", .arm = with_stock_sgd});
}

}  // namespace ampguard::harness

#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/mlverse/torch/issues/305",
      .symptom = "A layer that a model holds twice has its weights listed twice, so each step moves them twice.",
      .cause =
          "parameters() does not leave out repeats, and the optimizer updates each entry. The report is about the list "
          "in R's torch; torch::nn's is the same."};
  // The output is the square of the weight 2, so its gradient is 4.
  const auto twice_one_layer = [](const Run& run) {
    const nn::Linear layer = scalar_layer(run, 2);
    return nn::Sequential{layer, layer};
  };
  const auto step = [](Run& run, nn::Sequential model, torch::optim::Optimizer& optimizer) {
    plain_step(run, optimizer, model->forward(column(run, {1})).sum());
    run.observe("weight", model->parameters().front());
  };

  Check& check = failure.add("it_moves_once", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("weight", {1.5}); };
  check.reported = [=](Run& run) {
    const nn::Sequential model = twice_one_layer(run);
    torch::optim::SGD optimizer(model->parameters(), 0.125);
    step(run, model, optimizer);
  };
  check.symptom = {.violates = {"weight"}, .shows = [](Expect& shown) { shown.values("weight", {1}); }};
  check.fixed = [=](Run& run) {
    const nn::Sequential model = twice_one_layer(run);
    SGD optimizer(model->parameters(), {.lr = 0.125});
    step(run, model, optimizer);
  };
  const auto by_name = [=](Run& run) {
    const nn::Sequential model = twice_one_layer(run);
    SGD optimizer(model->named_parameters(), {.lr = 0.125});
    step(run, model, optimizer);
  };
  check.also.push_back({.name = "named parameters", .arm = by_name});
  const auto by_trainer = [=](Run& run) {
    nn::Sequential model = twice_one_layer(run);
    torch::optim::SGD optimizer(model->parameters(), 0.125);
    const auto loss = [&](const Batch& batch) { return model->forward(batch[0]).sum(); };
    trainer_for(run, *model, optimizer, loss).train_batch({column(run, {1})});
    run.observe("weight", model->parameters().front());
  };
  check.also.push_back({.name = "a Trainer with LibTorch's optimizer", .arm = by_trainer});
  const auto by_scaler = [=](Run& run) {
    nn::Sequential model = twice_one_layer(run);
    torch::optim::SGD optimizer(model->parameters(), 0.125);
    GradScaler scaler(run.device());
    scaled_step(run, scaler, optimizer, model->forward(column(run, {1})).sum());
    run.observe("weight", model->parameters().front());
  };
  check.also.push_back({.name = "a scaler with LibTorch's optimizer", .arm = by_scaler});
}

}  // namespace ampguard::harness

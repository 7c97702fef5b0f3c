#include "harness/case.h"
#include "harness/upstream/python_scaler.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/NVIDIA/apex/issues/873",
      .symptom = "Once the first of its two backward passes overflows, a second-order loss never recovers.",
      .cause = "The dynamic scale covers only the last pass, so the factor on the first never falls."};
  static constexpr int kBatches = 8;
  // A gradient penalty: (slope - 1)^2, where the slope is the layer's weight and is found by a backward pass.
  const auto penalty = [](const Run& run, nn::Linear layer, const std::function<at::Tensor(const at::Tensor&)>& scale) {
    const at::Tensor x = column(run, {1}).requires_grad_();
    const at::Tensor y = layer(x).to(at::kFloat).sum();
    const at::Tensor slope =
        torch::autograd::grad({scale(y)}, {x}, {}, /*retain_graph=*/true, /*create_graph=*/true)[0];
    return ((slope / scale(torch::ones_like(y))) - 1).square().sum();
  };
  const auto observe = [](Run& run, const nn::Linear& layer) {
    run.observe("steps applied", run.steps_applied());
    run.observe("weight", layer->weight);
  };

  Check& check = failure.add("the_inner_scale_falls_too", Recipe::kModelled);
  check.no_witness = "Apex runs only on a GPU";
  check.expect = [](Expect& expect) {
    // A slope of 2 fits fp16 from a scale of 16384 down. Each step then halves the weight's distance from 1.
    expect.equal("steps applied", kBatches - 2);
    expect.values("weight", {1 + 0x1p-6});
  };
  check.reported = [=](Run& run) {
    const nn::Linear layer = scalar_layer(run, 2);
    torch::optim::SGD optimizer(layer->parameters(), 0.25);
    upstream::PythonScaler scaler(run);
    const auto by_hand = [factor = scaler.get_scale()](const at::Tensor& y) { return y * factor; };
    const auto loss = [&] { return penalty(run, layer, by_hand); };
    for (int batch = 0; batch < kBatches; ++batch) {
      scaler.iterate(optimizer, upstream::under_stock_autocast(run.device(), at::kHalf, loss));
    }
    observe(run, layer);
  };
  check.symptom = {.violates = {"steps applied", "weight"},
                   .shows = [](Expect& shown) { shown.equal("steps applied", 0); }};
  check.fixed = [=](Run& run) {
    nn::Linear layer = scalar_layer(run, 2);
    SGD optimizer(layer->named_parameters(), {.lr = 0.25});
    const GradScaler* scaler = nullptr;
    const auto by_scaler = [&](const at::Tensor& y) { return scaler->scale(y); };
    const auto loss = [&](const Batch& /*batch*/) { return penalty(run, layer, by_scaler); };
    Trainer trainer = trainer_for(run, *layer, optimizer, loss, {.precision = at::kHalf});
    scaler = &trainer.scaler();
    for (int batch = 0; batch < kBatches; ++batch) trainer.train_batch({});
    observe(run, layer);
  };
  const auto in_a_loop = [=](Run& run, bool with_a_fixed_factor, int batches) {
    const nn::Linear layer = scalar_layer(run, 2);
    SGD optimizer(layer->named_parameters(), {.lr = 0.25});
    GradScaler scaler(run.device());
    const double factor = scaler.get_scale();
    const auto scale = [&](const at::Tensor& y) { return with_a_fixed_factor ? y * factor : scaler.scale(y); };
    const auto loss = [&] {
      const Autocast fp16(run.device(), at::kHalf);
      return penalty(run, layer, scale);
    };
    for (int batch = 0; batch < batches; ++batch) scaled_step(run, scaler, optimizer, loss());
    observe(run, layer);
  };
  check.also.push_back({.name = "a loop of one's own",
                        .arm = [=](Run& run) { in_a_loop(run, /*with_a_fixed_factor=*/false, kBatches); }});
  // No scaler can lower a factor that the program keeps to itself, so such a run has to be stopped.
  check.also.push_back({.name = "the report's own calls",
                        .arm = [=](Run& run) { in_a_loop(run, /*with_a_fixed_factor=*/true, /*batches=*/200); },
                        .refusal = "steps in a row had non-finite gradients"});
}

}  // namespace ampguard::harness

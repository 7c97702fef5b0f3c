#include "harness/case.h"
#include "harness/upstream/naive_parallel.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/huggingface/transformers/issues/608",
      .symptom = "On several replicas the loss is not the batch's mean if the batch does not divide evenly.",
      .cause = "The replicas' means are averaged with no regard to how many rows each had."};
  const auto mean_loss = [](nn::Module& layer, const Tensors& in) {
    return Tensors{layer.as<nn::Linear>()->forward(in[0]).mean()};
  };
  const auto observe = [](Run& run, nn::Linear layer, const at::Tensor& loss) {
    loss.backward();
    run.observe("loss and gradient", torch::stack({loss, layer->weight.grad().sum()}));
  };

  Check& check = failure.add("each_row_weighs_the_same", Recipe::kModelled);
  check.expect = [](Expect& expect) { expect.values("loss and gradient", {2, 2}, {.absolute = 1e-6}); };
  check.reported = [=](Run& run) {
    nn::Linear layer = scalar_layer(run, 1);
    observe(run, layer, upstream::naive_parallel(*layer, 2, mean_loss, {column(run, {1, 1, 4})})[0].mean());
  };
  check.symptom = {.violates = {"loss and gradient"},
                   .shows = [](Expect& shown) { shown.values("loss and gradient", {2.5, 2.5}); }};
  check.fixed = [=](Run& run) {
    nn::Linear layer = scalar_layer(run, 1);
    DataParallel parallel = replicas_of(run, *layer, 2, mean_loss, {.outputs = {{.axis = std::nullopt}}});
    observe(run, layer, parallel.forward({column(run, {1, 1, 4})})[0]);
  };
  const auto mean_of_means = [=](Run& run) {
    nn::Linear layer = scalar_layer(run, 1);
    DataParallel parallel = replicas_of(run, *layer, 2, mean_loss);
    observe(run, layer, parallel.forward({column(run, {1, 1, 4})})[0].mean());
  };
  check.also.push_back({.name = "the report's own calls", .arm = mean_of_means, .refusal = "has no batch axis"});
}

}  // namespace ampguard::harness

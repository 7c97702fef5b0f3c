#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/19540",
                    .symptom = "A model that is trained through the C++ data-parallel helper never improves.",
                    .cause = "Before 1.2 its replicas were plain clones, with no path in autograd back to the model."};
  const auto observe = [](Run& run, nn::Linear layer) {
    run.observe("gradient", gradients_of(*layer));
    run.observe("weight", layer->weight);
  };

  Check& check = failure.add("gradients_reach_the_model", Recipe::kModelled);
  check.no_witness = "the helper is a C++ header of LibTorch 1.1, and runs only on GPUs";
  check.expect = [](Expect& expect) {
    expect.values("gradient", {10});
    expect.values("weight", {0}, {.absolute = 1e-6});
  };
  check.reported = [=](Run& run) {
    nn::Linear layer = scalar_layer(run, 1);
    torch::optim::SGD optimizer(layer->parameters(), 0.1);
    Tensors outputs;
    for (const at::Tensor& rows : column(run, {1, 2, 3, 4}).chunk(2))
      outputs.push_back(forward_of<nn::Linear>(*layer->clone(), {rows})[0]);
    plain_step(run, optimizer, torch::cat(outputs).sum());
    observe(run, layer);
  };
  check.symptom = {.violates = {"gradient", "weight"}, .shows = [](Expect& shown) { shown.values("weight", {1}); }};
  check.fixed = [=](Run& run) {
    nn::Linear layer = scalar_layer(run, 1);
    SGD optimizer(layer->named_parameters(), {.lr = 0.1});
    DataParallel parallel = replicas_of(run, *layer, 2, forward_of<nn::Linear>);
    plain_step(run, optimizer, parallel.forward({column(run, {1, 2, 3, 4})})[0].sum());
    observe(run, layer);
  };
}

}  // namespace ampguard::harness

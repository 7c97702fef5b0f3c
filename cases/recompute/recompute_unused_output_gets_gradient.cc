#include "harness/case.h"
#include "harness/upstream/reentrant.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/58511",
      .symptom = "A weight behind a custom function's unused output gets a gradient of zero where it should have none.",
      .cause =
          "Autograd hands the function zeros for each output that the loss does not use. The report's function "
          "passes its inputs through; this one is a checkpoint."};
  const auto scenario = [](Run& run, const upstream::Checkpointer& checkpoint) {
    nn::Linear used = scalar_layer(run, 1);
    nn::Linear unused = scalar_layer(run, 1);
    nn::ModuleList heads(used, unused);
    // An optimizer leaves a weight with no gradient alone, but decays one whose gradient is zero.
    torch::optim::SGD optimizer(heads->parameters(), torch::optim::SGDOptions(1).weight_decay(0.5));
    const auto block = [&](const Tensors& in) { return Tensors{used(in[0]), unused(in[0])}; };
    plain_step(run, optimizer, checkpoint(*heads, block, {column(run, {1}).requires_grad_()})[0].sum());
    run.observe("used weight", used->weight);
    run.observe("idle weight", unused->weight);
    run.observe("idle weight has a gradient", unused->weight.grad().defined());
  };

  Check& check = failure.add("an_unused_head_is_left_alone", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.values("used weight", {-0.5});
    expect.values("idle weight", {1});
    expect.equal("idle weight has a gradient", 0);
  };
  check.reported = [=](Run& run) { scenario(run, upstream::reentrant_checkpoint); };
  check.symptom = {.violates = {"idle weight", "idle weight has a gradient"},
                   .shows = [](Expect& shown) { shown.values("idle weight", {0.5}); }};
  check.fixed = [=](Run& run) { scenario(run, recompute); };
}

}  // namespace ampguard::harness

#include "harness/case.h"
#include "harness/upstream/reentrant.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/81296",
                    .symptom = "A weight that is used inside and outside a checkpoint has its gradient hook run twice.",
                    .cause = "The replay is a backward pass of its own, so the hook sees each share of the gradient."};
  // Each use gives the weight a gradient of 1. The hook clamps, so it matters whether it sees them apart.
  const auto scenario = [](Run& run, const upstream::Checkpointer& checkpoint) {
    nn::Linear layer = scalar_layer(run, 1);
    int calls = 0;
    layer->weight.register_hook([&](const at::Tensor& gradient) {
      ++calls;
      return gradient.clamp(-1, 1);
    });
    const auto block = [&](const Tensors& in) { return Tensors{layer(in[0])}; };
    layer(checkpoint(*layer, block, {column(run, {1}).requires_grad_()})[0]).sum().backward();
    run.observe("calls of the hook", calls);
    run.observe("gradient", layer->weight.grad());
  };

  Check& check = failure.add("a_hook_sees_the_whole_gradient_once", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("calls of the hook", 1);
    expect.values("gradient", {1});
  };
  check.reported = [=](Run& run) { scenario(run, upstream::reentrant_checkpoint); };
  check.symptom = {.violates = {"calls of the hook", "gradient"},
                   .shows = [](Expect& shown) { shown.equal("calls of the hook", 2); }};
  check.fixed = [=](Run& run) { scenario(run, recompute); };
}

}  // namespace ampguard::harness

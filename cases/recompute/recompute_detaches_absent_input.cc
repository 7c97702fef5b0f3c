#include "harness/case.h"
#include "harness/upstream/reentrant.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/pull/17969",
                    .symptom = "A checkpointed function cannot be given nothing for an optional argument.",
                    .cause = "Before 1.1, every argument was detached for the replay, whether it was a tensor or not."};
  // The absent mask comes first, so that the other input's gradient has to find its place behind it.
  const auto scenario = [](Run& run, const upstream::Checkpointer& checkpoint) {
    nn::Linear layer = scalar_layer(run, 2);
    const auto block = [&](const Tensors& in) { return Tensors{layer(in[0].defined() ? in[0] * in[1] : in[1])}; };
    const at::Tensor input = column(run, {1, 1, 1}).requires_grad_();
    checkpoint(*layer, block, {at::Tensor(), input})[0].sum().backward();
    run.observe("weight's gradient", layer->weight.grad());
    run.observe("input's gradient", input.grad());
  };

  Check& check = failure.add("a_mask_may_be_left_out", Recipe::kModelled);
  check.no_witness = "the last release with the bug, torch 1.0.1, has no build for Python 3.8 or later";
  check.expect = [](Expect& expect) {
    expect.values("weight's gradient", {3});
    expect.values("input's gradient", {2, 2, 2});
  };
  check.reported = [=](Run& run) { scenario(run, upstream::reentrant_checkpoint); };
  check.symptom = {.error = "undefined Tensor"};
  check.fixed = [=](Run& run) { scenario(run, recompute); };
}

}  // namespace ampguard::harness

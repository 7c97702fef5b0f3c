#include "harness/case.h"
#include "harness/upstream/reentrant.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/Lyken17/pytorch-memonger/issues/7",
      .symptom = "A model with in-place activations throws about a leaf once it is cut into checkpointed segments.",
      .cause = "The replay makes a leaf of a segment's input, and the segment begins by changing that in place."};
  // The report's activation is a ReLU. A leaky one also shows if it is applied to the same values twice.
  const auto scenario = [](Run& run, const upstream::Checkpointer& checkpoint) {
    nn::Linear front = scalar_layer(run, 1);
    nn::Linear back = scalar_layer(run, 3);
    nn::LeakyReLU activation(nn::LeakyReLUOptions().negative_slope(0.5).inplace(true));
    const auto segment = [&](const Tensors& in) { return Tensors{back(activation(in[0]))}; };
    checkpoint(*back, segment, {front(column(run, {-2, 4}))})[0].sum().backward();
    run.observe("front gradient", front->weight.grad());
    run.observe("back gradient", back->weight.grad());
  };

  Check& check = failure.add("a_segment_may_change_its_input", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.values("front gradient", {9});
    expect.values("back gradient", {3});
  };
  check.reported = [=](Run& run) { scenario(run, upstream::reentrant_checkpoint); };
  check.symptom = {.error = "a leaf Variable that requires grad is being used in an in-place operation"};
  check.fixed = [=](Run& run) { scenario(run, recompute); };
}

}  // namespace ampguard::harness

#include "harness/case.h"
#include "harness/upstream/reentrant.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/ooples/AiDotNet.Tensors/pull/643",
                    .symptom = "The layers of a checkpointed segment silently do not learn, while all others do.",
                    .cause = "The replay differentiates by the segment's input alone, not by the weights it reads."};
  // The segment reads a weight of the module that it names, and one that it has only captured.
  const auto scenario = [](Run& run, const upstream::Checkpointer& checkpoint) {
    nn::Linear front = scalar_layer(run, 1);
    nn::Linear own = scalar_layer(run, 2);
    nn::Linear captured = scalar_layer(run, 4);
    const auto segment = [&](const Tensors& in) { return Tensors{captured(own(in[0]))}; };
    checkpoint(*own, segment, {front(column(run, {1, 1, 1}))})[0].sum().backward();
    run.observe("front gradient", gradients_of(*front)["weight"]);
    run.observe("own gradient", gradients_of(*own)["weight"]);
    run.observe("captured gradient", gradients_of(*captured)["weight"]);
  };

  Check& check = failure.add("every_weight_that_is_read_learns", Recipe::kModelled);
  check.no_witness = "the project is written in C# and has no release on PyPI";
  check.expect = [](Expect& expect) {
    expect.values("front gradient", {24});
    expect.values("own gradient", {12});
    expect.values("captured gradient", {6});
  };
  check.reported = [=](Run& run) {
    scenario(run, [](nn::Module& /*owner*/, const upstream::Block& segment, const Tensors& inputs) {
      return upstream::Reentrant::run(segment, inputs, /*by_inputs_only=*/true);
    });
  };
  check.symptom = {.violates = {"own gradient", "captured gradient"},
                   .shows = [](Expect& shown) { shown.values("own gradient", {0}); }};
  check.fixed = [=](Run& run) { scenario(run, recompute); };
}

}  // namespace ampguard::harness

#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/EleutherAI/gpt-neox/pull/1016",
      .symptom = "After a model is cast to bf16, neighbouring positions get the same rotary encoding.",
      .cause = "The cast also narrows the buffer of frequencies, and positions are computed in that buffer's type."};
  const auto cast_and_encode = [](Run& run, const std::function<void(nn::Module&)>& cast) {
    Scripted model(run, {1});
    const at::Tensor frequencies = model.register_buffer("frequencies", run.tensor({1, 1.001}));
    cast(model);
    run.observe("bytes in a weight", static_cast<double>(model.w.element_size()));
    run.observe("bytes in a frequency", static_cast<double>(frequencies.element_size()));
    run.observe("phases", torch::outer(run.tensor({256, 257}, frequencies.scalar_type()), frequencies));
  };

  Check& check = failure.add("buffers_keep_their_type", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("bytes in a weight", 2);
    expect.equal("bytes in a frequency", 4);
    expect.values("phases", {256, 256.256, 257, 257.257}, {.relative = 1e-6});
  };
  check.reported = [=](Run& run) { cast_and_encode(run, [](nn::Module& model) { model.to(at::kBFloat16); }); };
  check.symptom = {.violates = {"bytes in a frequency", "phases"},
                   .shows = [](Expect& shown) { shown.values("phases", {256, 256, 256, 256}); }};
  check.fixed = [=](Run& run) { cast_and_encode(run, [](nn::Module& model) { cast_weights(model, at::kBFloat16); }); };
}

}  // namespace ampguard::harness

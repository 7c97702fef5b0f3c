#include "harness/case.h"
#include "harness/upstream/replay.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/71124",
      .symptom = "A checkpointed block runs in bf16 in the forward pass, and in fp16 when it is computed again.",
      .cause = "The replay restores only whether autocast was on, and gets the device's default type."};
  using Block = std::function<at::Tensor(const at::Tensor&)>;
  using Backward = std::function<void(at::ScalarType, nn::Module&, const Block&, const at::Tensor&)>;
  const auto half_square = [](const at::Tensor& y) { return y.to(at::kFloat).square().sum() / 2; };
  // The default is bf16 on a CPU and fp16 on a GPU, so each type gets a y = w x that the other cannot hold.
  const auto in_both_types = [](Run& run, const Backward& backward) {
    for (const auto& [type, w, x] : {std::tuple(at::kBFloat16, 512.0, 256.0), std::tuple(at::kHalf, 2.0, 2 + 0x1p-9)}) {
      nn::Linear layer = scalar_layer(run, w);
      at::Tensor latest;
      backward(type, *layer, [&](const at::Tensor& input) { return latest = layer(input); }, column(run, {x}));
      const bool is_default = (type == at::kHalf) == run.device().is_cuda();
      const std::string which = is_default ? "default type" : "other type";
      run.observe("the replay keeps the " + which, latest.scalar_type() == type);
      run.observe("gradient in the " + which, layer->weight.grad());
    }
  };

  Check& check = failure.add("the_replay_has_the_first_type", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("the replay keeps the default type", 1);
    expect.equal("the replay keeps the other type", 1);
    // The gradient is w x^2, which fp16 rounds to 11 bits.
    const bool default_is_fp16 = expect.run().device().is_cuda();
    expect.values("gradient in the default type", {default_is_fp16 ? 8 + 0x1p-6 : 0x1p25});
    expect.values("gradient in the other type", {default_is_fp16 ? 0x1p25 : 8 + 0x1p-6});
  };
  check.reported = [=](Run& run) {
    in_both_types(run, [&](at::ScalarType type, nn::Module& /*layer*/, const Block& block, const at::Tensor& x) {
      upstream::checkpointed_backward(run, type, [&] { return block(x); }, half_square);
    });
  };
  check.symptom = {.violates = {"the replay keeps the other type", "gradient in the other type"}};
  check.fixed = [=](Run& run) {
    in_both_types(run, [&](at::ScalarType type, nn::Module& layer, const Block& block, const at::Tensor& x) {
      std::optional<Autocast> autocast(std::in_place, run.device(), type);
      const at::Tensor y = recompute(layer, [&](const Tensors& inputs) { return Tensors{block(inputs[0])}; }, {x})[0];
      autocast.reset();
      half_square(y).backward();
    });
  };
}

}  // namespace ampguard::harness

#include <numbers>

#include "harness/case.h"

namespace ampguard::harness {
namespace {

constexpr double kFrequency = 0.7;
constexpr double kFrequencyInBf16 = 179.0 / 256;
constexpr double kDistance = 4000;

// The last token attends to itself and to a far one. Both are the vector (1, 0) before they are rotated.
void cast_and_attend(Run& run, const std::function<void(nn::Module&)>& cast) {
  Scripted model(run, {1});
  const at::Tensor frequency = model.register_buffer("frequency", run.tensor({kFrequency}));
  cast(model);
  // The angles are computed in fp32, which cannot bring back what the buffer has lost.
  const at::Tensor angles = run.tensor({0, kDistance}) * frequency.to(at::kFloat);
  const at::Tensor rotation = torch::stack({angles.cos(), angles.sin()}, 1).to(model.w.scalar_type());
  const at::Tensor keys = (rotation * model.w).view({1, 1, 2, 2});
  const at::Tensor values = torch::eye(2, keys.options()).view({1, 1, 2, 2});
  const at::Tensor weights = torch::scaled_dot_product_attention(keys.narrow(2, 1, 1), keys, values);
  run.observe("is bf16", weights.scalar_type() == at::kBFloat16);
  run.observe("far token's weight", weights.flatten()[0]);
}

// The scores are cos(angle) and 1, over the root of the head's size.
double far_weight(double frequency) {
  return 1 / (1 + std::exp((1 - std::cos(kDistance * frequency)) / std::numbers::sqrt2));
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/NVIDIA-NeMo/Automodel/pull/2549",
      .symptom = "A model that was cast to bf16 gives other logits than its weights give in another library.",
      .cause = "The cast rounds the rotary frequencies, and an angle's error grows with the distance."};

  Check& check = failure.add("a_far_token_keeps_its_weight", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("is bf16", 1);
    expect.equal("far token's weight", far_weight(kFrequency), {.relative = 0x1p-6});
  };
  check.reported = [](Run& run) { cast_and_attend(run, [](nn::Module& model) { model.to(at::kBFloat16); }); };
  check.symptom = {.violates = {"far token's weight"}, .shows = [](Expect& shown) {
                     shown.equal("far token's weight", far_weight(kFrequencyInBf16), {.relative = 0x1p-6});
                   }};
  check.fixed = [](Run& run) { cast_and_attend(run, [](nn::Module& model) { cast_weights(model, at::kBFloat16); }); };
}

}  // namespace ampguard::harness

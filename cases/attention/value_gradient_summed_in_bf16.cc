#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

constexpr int64_t kHeads = 128;
constexpr int64_t kQueries = 128;

// All heads share two equal keys, so each of their queries adds a half to the gradient of either value.
template <class Guard>
void forward_and_backward(Run& run, at::Device device) {
  const at::Tensor queries = torch::zeros({1, kHeads, kQueries, 1}, device);
  const at::Tensor keys = torch::zeros({1, 1, 2, 1}, device);
  const at::Tensor values = torch::ones({1, 1, 2, 1}, device).requires_grad_();
  at::Tensor output;
  {
    const Guard bf16(device, at::kBFloat16);
    output = torch::scaled_dot_product_attention(queries, keys, values, /*attn_mask=*/{}, /*dropout_p=*/0,
                                                 /*is_causal=*/false, /*scale=*/{}, /*enable_gqa=*/true);
  }
  output.sum().backward();
  run.observe("is bf16", output.scalar_type() == at::kBFloat16);
  run.observe("values' gradient", values.grad());
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/facebookresearch/xformers/pull/467",
                    .symptom = "The backward pass of fused attention adds up its gradients in the narrow type.",
                    .cause =
                        "Each block's share is added to a sum that has been rounded, until it no longer counts. The "
                        "report mends a GPU's kernel in fp16; LibTorch's flash attention for the CPU still sums so."};
  constexpr double kGradient = 0.5 * kHeads * kQueries;

  Check& check = failure.add("every_query_counts", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("is bf16", 1);
    expect.values("values' gradient", {kGradient, kGradient}, {.relative = 0x1p-7});
  };
  // This arm stays on the CPU, because only the CPU's kernel has the bug.
  check.reported = [](Run& run) { forward_and_backward<upstream::StockAutocast>(run, at::kCPU); };
  check.symptom = {.violates = {"values' gradient"},
                   .shows = [](Expect& shown) { shown.below("values' gradient", 0.6 * kGradient); }};
  check.fixed = [](Run& run) { forward_and_backward<Autocast>(run, at::kCPU); };
  check.also.push_back({.name = "the back end's own device",
                        .arm = [](Run& run) { forward_and_backward<Autocast>(run, run.device()); }});
}

}  // namespace ampguard::harness

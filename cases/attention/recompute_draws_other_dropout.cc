#include "harness/case.h"
#include "harness/upstream/reentrant.h"

namespace ampguard::harness {
namespace {

constexpr int64_t kKeys = 64;

// The keys are equal and the values are the identity, so the output is the one query's weights after dropout. Those
// weights are also the gradient of each column of the values. Two masks are alike by a chance of 2^-64.
void checkpointed_attention(Run& run, const upstream::Checkpointer& checkpoint) {
  torch::manual_seed(0);
  nn::Module owner;
  const at::Tensor keys = torch::zeros({1, 1, kKeys, kKeys}, torch::device(run.device()).dtype(at::kBFloat16));
  const at::Tensor values = torch::eye(kKeys, keys.options()).view(keys.sizes()).requires_grad_();
  const auto block = [&](const Tensors& inputs) {
    return Tensors{torch::scaled_dot_product_attention(keys.narrow(2, 0, 1), keys, inputs[0], /*attn_mask=*/{},
                                                       /*dropout_p=*/0.5)};
  };
  const at::Tensor output = checkpoint(owner, block, {values})[0];
  output.sum().backward();
  const at::Tensor kept = output.flatten().ne(0);
  run.observe("some keys are dropped", kept.any().logical_and(kept.all().logical_not()));
  run.observe("the kept keys get the gradient", kept.equal(values.grad().select(3, 0).flatten().ne(0)));
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/allenai/OLMo-core/pull/828",
                    .symptom = "A transformer with dropout trains to a worse loss once activation checkpointing is on.",
                    .cause =
                        "The checkpoint is told not to keep the random state, so backward drops other elements than "
                        "forward did. The report's dropout is on the residual path, and here it is the attention's."};

  Check& check = failure.add("backward_sees_the_same_mask", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.values("some keys are dropped", {1});
    expect.equal("the kept keys get the gradient", 1);
  };
  check.reported = [](Run& run) { checkpointed_attention(run, upstream::reentrant_checkpoint); };
  check.symptom = {.violates = {"the kept keys get the gradient"}};
  check.fixed = [](Run& run) { checkpointed_attention(run, recompute); };
}

}  // namespace ampguard::harness

#include "harness/case.h"

namespace ampguard::harness {
namespace {

// The weights of the query and the key are 0, and those of the value and the output are 1.
nn::MultiheadAttention averaging_attention(const Run& run) {
  nn::MultiheadAttention attention(nn::MultiheadAttentionOptions(1, 1).bias(false));
  attention->to(run.device());
  attention->in_proj_weight.data().copy_(column(run, {0, 0, 1}));
  attention->out_proj->weight.data().fill_(1);
  return attention;
}

// A batch is the padding of two sequences of three ones. In the first batch, one sequence has only a single token.
std::vector<Batch> paddings(const Run& run) {
  return {{run.tensor({0, 0, 0, 0, 1, 1}, at::kBool).view({2, 3})}, {run.tensor(Values(6), at::kBool).view({2, 3})}};
}

// A token sees itself and the one before it. The loss takes only the first tokens, so it is 2 for either batch, and so
// are the true gradients of the value's and the output's weights.
at::Tensor loss_of(const Run& run, nn::MultiheadAttention& attention, const Batch& batch) {
  const at::Tensor tokens = torch::ones({3, 2, 1}, run.device());
  const at::Tensor window = run.tensor({0, -INFINITY, -INFINITY, 0, 0, -INFINITY, -INFINITY, 0, 0}).view({3, 3});
  return std::get<0>(attention(tokens, tokens, tokens, batch[0], /*need_weights=*/true, window))[0].sum();
}

void observe(Run& run, const nn::MultiheadAttention& attention) {
  run.observe("weights", torch::cat({attention->in_proj_weight, attention->out_proj->weight}));
}

template <class Sgd>
void plain_loop(Run& run) {
  nn::MultiheadAttention attention = averaging_attention(run);
  Sgd optimizer(attention->parameters(), {0.25});
  run.observe("first loss", loss_of(run, attention, paddings(run)[0]));
  for (const Batch& batch : paddings(run)) plain_step(run, optimizer, loss_of(run, attention, batch));
  observe(run, attention);
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/41508",
      .symptom =
          "MultiheadAttention with a window and padding has NaN gradients, though the loss leaves the padding out.",
      .cause = "A padded query sees no key, so its softmax is NaN, and backward multiplies that by a gradient of 0."};

  // The library does not mend the gradient. It keeps that gradient from the weights, though the loss gives no sign of
  // it.
  // Every arm is in fp32, as the report is. LibTorch's C++ module refuses a padding mask with narrow scores.
  Check& check = failure.add("a_row_without_keys_costs_one_batch", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("weights", {0, 0, 0.5, 0.5}); };
  check.reported = plain_loop<torch::optim::SGD>;
  check.symptom = {.violates = {"weights"}, .shows = [](Expect& shown) {
                     shown.values("weights", {NAN, NAN, NAN, NAN});
                     shown.equal("first loss", 2);
                   }};
  check.fixed = plain_loop<SGD>;
  check.also.push_back({.name = "a Trainer with LibTorch's SGD", .arm = [](Run& run) {
                          nn::MultiheadAttention attention = averaging_attention(run);
                          torch::optim::SGD optimizer(attention->parameters(), 0.25);
                          const auto loss = [&](const Batch& batch) { return loss_of(run, attention, batch); };
                          trainer_for(run, *attention, optimizer, loss).fit(paddings(run));
                          observe(run, attention);
                        }});
}

}  // namespace ampguard::harness

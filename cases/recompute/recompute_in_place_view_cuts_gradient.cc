#include "harness/case.h"
#include "harness/upstream/reentrant.h"

namespace ampguard::harness {
namespace {

// A view that was changed in place took its history from its base, which a pass without a graph gave none.
Tensors checkpoint_before_1_5(nn::Module& owner, const upstream::Block& block, const Tensors& inputs) {
  Tensors outputs = upstream::reentrant_checkpoint(owner, block, inputs);
  for (at::Tensor& output : outputs) {
    if (!output.is_view() || output._version() == 0) continue;
    const at::Tensor base = at::Tensor(output._base()).detach().requires_grad_();
    output = base.as_strided(output.sizes(), output.strides(), output.storage_offset());
  }
  return outputs;
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/36383",
      .symptom = "No gradient passes a checkpoint whose result is a view that was changed in place, and nothing warns.",
      .cause = "Before 1.5, the view's own history replaced the checkpoint's node."};
  const auto scenario = [](Run& run, const upstream::Checkpointer& checkpoint) {
    nn::Linear front = scalar_layer(run, 1);
    nn::Linear back = scalar_layer(run, 2);
    const auto block = [&](const Tensors& in) { return Tensors{back(in[0]).view(-1).relu_()}; };
    checkpoint(*back, block, {front(column(run, {-1, 1, 2}))})[0].sum().backward();
    run.observe("front gradient", gradients_of(*front)["weight"]);
    run.observe("back gradient", gradients_of(*back)["weight"]);
  };

  Check& check = failure.add("gradients_pass_a_changed_view", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.values("front gradient", {6});
    expect.values("back gradient", {3});
  };
  check.reported = [=](Run& run) { scenario(run, checkpoint_before_1_5); };
  check.symptom = {.violates = {"front gradient", "back gradient"},
                   .shows = [](Expect& shown) { shown.values("back gradient", {0}); }};
  check.fixed = [=](Run& run) { scenario(run, recompute); };
}

}  // namespace ampguard::harness

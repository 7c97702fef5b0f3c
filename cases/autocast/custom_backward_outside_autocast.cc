#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

using torch::autograd::AutogradContext;

template <bool kCarriesAutocast>
struct Product : torch::autograd::Function<Product<kCarriesAutocast>> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const at::Tensor& weight) {
    if (kCarriesAutocast) remember_autocast(context);
    context->save_for_backward({input, weight});
    return input.mm(weight);
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    std::optional<AutocastOfForward> autocast;
    if (kCarriesAutocast) autocast.emplace(context);
    const Tensors saved = context->get_saved_variables();
    return {gradients[0].mm(saved[1].t()), saved[0].t().mm(gradients[0])};
  }
};

// A bf16 input meets an fp32 weight. Backward is called after the guard has ended, as is usual.
template <class Guard, bool kCarriesAutocast>
void forward_and_backward(Run& run) {
  const at::Tensor input = column(run, {1, 1, 1}).to(at::kBFloat16).requires_grad_();
  const at::Tensor weight = column(run, {2}).requires_grad_();
  at::Tensor loss;
  {
    const Guard bf16(run.device(), at::kBFloat16);
    loss = Product<kCarriesAutocast>::apply(input, weight).sum();
  }
  loss.backward();
  run.observe("input's gradient", input.grad());
  run.observe("weight's gradient", weight.grad());
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/ao/issues/4616",
      .symptom = "Under bf16 autocast, a custom linear function's backward throws about mixed types.",
      .cause = "It multiplies a bf16 gradient by the fp32 weight that it saved, and autocast is off there."};
  const std::string mixed_types = "to have the same dtype";

  Check& check = failure.add("backward_has_the_autocast_of_forward", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.values("input's gradient", {2, 2, 2});
    expect.values("weight's gradient", {3});
  };
  check.reported = forward_and_backward<upstream::StockAutocast, false>;
  check.symptom = {.error = mixed_types};
  check.fixed = forward_and_backward<Autocast, true>;
  // A function that does not ask for its autocast still meets LibTorch's own refusal.
  check.also.push_back(
      {.name = "the report's own calls", .arm = forward_and_backward<Autocast, false>, .refusal = mixed_types});
}

}  // namespace ampguard::harness

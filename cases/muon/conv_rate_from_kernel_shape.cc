#include "cases/muon/matrices.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/ultralytics/ultralytics/pull/25846",
      .symptom = "Muon's steps are too small for a convolution that has more filters than inputs to each.",
      .cause = "The rate's factor comes from the kernel's height and width, not from the flattened matrix."};
  // This 1x1 convolution is a linear layer from 2 features to 50, whose factor is sqrt(50 / 2) = 5.
  constexpr int64_t kFilters = 50;
  const Values diagonal = {2, 3};
  const Values elements = diagonal_matrix(diagonal, kFilters);

  Check& check = failure.add("the_rate_follows_the_flattened_matrix", Recipe::kModelled);
  check.expect = [=](Expect& expect) { expect.values("weight", exact_step(diagonal, 5), kIterationInBf16); };
  check.reported = [=](Run& run) {
    const Matrix model(run, {kFilters, 2, 1, 1});
    model.loss_of(elements).backward();
    // The first step's momentum is a multiple of the gradient, and orthogonalizing takes that multiple out.
    const at::Tensor grad = model.w.grad();
    const at::Tensor update = newton_schulz(grad.flatten(1).to(at::kBFloat16)).view_as(grad);
    const double ratio = static_cast<double>(grad.size(-2)) / static_cast<double>(grad.size(-1));
    model.w.detach().sub_(update, std::sqrt(std::max(1.0, ratio)));
    run.observe("weight", model.w.flatten(1).diagonal());
  };
  check.symptom = {.violates = {"weight"},
                   .shows = [=](Expect& shown) { shown.values("weight", exact_step(diagonal), kIterationInBf16); }};
  check.fixed = [=](Run& run) {
    const Matrix model(run, {kFilters, 2, 1, 1});
    Muon optimizer(model.named_parameters(), {.lr = 1});
    plain_step(run, optimizer, model.loss_of(elements));
    run.observe("weight", model.w.flatten(1).diagonal());
  };
}

}  // namespace ampguard::harness

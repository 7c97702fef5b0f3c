#include "harness/case.h"
#include "harness/upstream/python_scaler.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/58228",
                    .symptom = "The scaler throws on a model that has complex parameters.",
                    .cause = "LibTorch's operator that checks and unscales gradients has no kernel for complex types."};
  const auto a_step_and_an_overflow = [](Run& run, auto& scaler) {
    const at::Tensor weight = torch::complex(run.tensor({1}), run.tensor({2})).requires_grad_();
    torch::optim::SGD optimizer(Tensors{weight}, 0.25);
    // The first loss is the squared modulus. In the second only the imaginary part's gradient overflows.
    for (const double factor : {1.0, 1e36}) {
      optimizer.zero_grad();
      scaler.scale((torch::view_as_real(weight).square() * run.tensor({1, factor})).sum()).backward();
      scaler.step(optimizer);
      scaler.update();
    }
    run.observe("weight", torch::view_as_real(weight));
    run.observe("scale", scaler.get_scale());
  };

  Check& check = failure.add("both_parts_are_unscaled_and_checked", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.values("weight", {0.5, 1});
    expect.equal("scale", 32768);
  };
  check.reported = [=](Run& run) {
    upstream::PythonScaler scaler(run);
    a_step_and_an_overflow(run, scaler);
  };
  check.symptom = {.error = "not implemented for 'ComplexFloat'"};
  check.fixed = [=](Run& run) {
    GradScaler scaler(run.device());
    a_step_and_an_overflow(run, scaler);
  };
}

}  // namespace ampguard::harness

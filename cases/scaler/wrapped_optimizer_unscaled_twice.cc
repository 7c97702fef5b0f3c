#include "harness/case.h"
#include "harness/upstream/python_scaler.h"

namespace ampguard::harness {
namespace {

// Python's scaler notes what it has unscaled by the optimizer's identity. Each of these two records stands for one.
struct RecordsByOptimizer {
  at::Tensor scale(const at::Tensor& loss) { return of_inner.scale(loss); }
  void unscale(torch::optim::Optimizer& wrapper) { of_wrapper.unscale(wrapper); }
  void step(torch::optim::Optimizer& inner) { of_inner.step(inner); }

  upstream::PythonScaler of_wrapper;
  upstream::PythonScaler of_inner;
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/huggingface/accelerate/issues/113",
                    .symptom = "With clipping under mixed precision, the gradients are unscaled twice.",
                    .cause = "Clipping unscales a wrapper, and the step is taken by the optimizer inside it."};
  // To a scaler, a wrapper and its optimizer are two optimizers over the same parameters.
  const auto clip_and_step = [](Run& run, const Scripted& model, auto& scaler, auto& wrapper, auto& inner) {
    scaler.scale(model.loss({3, 4})).backward();
    scaler.unscale(wrapper);
    nn::utils::clip_grad_norm_(model.parameters(), 1);
    scaler.step(inner);
    run.observe("weights", model.w);
  };

  Check& check = failure.add("a_gradient_is_divided_once", Recipe::kModelled);
  check.expect = [](Expect& expect) { expect.values("weights", {-0.6, -0.8}, {.relative = 1e-5}); };
  check.reported = [=](Run& run) {
    const Scripted model(run, {0, 0});
    torch::optim::SGD wrapper(model.parameters(), 1);
    torch::optim::SGD inner(model.parameters(), 1);
    RecordsByOptimizer scaler{.of_wrapper = upstream::PythonScaler(run), .of_inner = upstream::PythonScaler(run)};
    clip_and_step(run, model, scaler, wrapper, inner);
  };
  check.symptom = {.violates = {"weights"}, .shows = [](Expect& shown) {
                     shown.values("weights", {-0.6 / 65536, -0.8 / 65536}, {.relative = 1e-5});
                   }};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {0, 0});
    SGD wrapper(model.named_parameters(), {.lr = 1});
    SGD inner(model.named_parameters(), {.lr = 1});
    GradScaler scaler(run.device());
    clip_and_step(run, model, scaler, wrapper, inner);
    record_last_step(run, inner);
  };
}

}  // namespace ampguard::harness

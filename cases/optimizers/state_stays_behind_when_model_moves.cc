#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/WenjieDu/PyPOTS/issues/599",
                    .symptom = "A run that is moved from a GPU to the CPU for lack of memory cannot go on there.",
                    .cause = "Moving the model leaves the optimizer's state on the GPU."};
  // The first step leaves a momentum of 1, so the second moves each weight by 1.5.
  const auto step_move_and_step = [](Run& run, Scripted& model, torch::optim::Optimizer& optimizer) {
    plain_step(run, optimizer, model.loss({1, 1}));
    model.to(at::kCPU);
    plain_step(run, optimizer, model.loss({1, 1}));
    run.observe("weights", model.w);
    run.observe("they are on the CPU", model.w.is_cpu());
  };

  Check& check = failure.add("the_momentum_follows_its_weights", Recipe::kStock);
  check.needs_cuda_tensors = true;
  check.expect = [](Expect& expect) {
    expect.values("weights", {-2.5, -2.5});
    expect.equal("they are on the CPU", 1);
  };
  check.reported = [=](Run& run) {
    Scripted model(run, {0, 0});
    torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(1).momentum(0.5));
    step_move_and_step(run, model, optimizer);
  };
  check.symptom = {.error = "Expected all tensors to be on the same device"};
  check.fixed = [=](Run& run) {
    Scripted model(run, {0, 0});
    SGD optimizer(model.parameters(), {.lr = 1, .momentum = 0.5});
    step_move_and_step(run, model, optimizer);
  };
}

}  // namespace ampguard::harness

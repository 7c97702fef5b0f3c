#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/Lightning-AI/pytorch-lightning/issues/17653",
      .symptom = "Forces, the gradient of an energy, cannot be computed in a validation even with gradients turned on.",
      .cause = "The validation runs in inference mode, which turning gradients on does not undo."};
  // The energy is (3x)^2, so its gradient at x = 2 is 36.
  const auto scenario = [](Run& run, const auto& validate_on) {
    nn::Linear model = scalar_layer(run, 3);
    const auto force = [&](const Batch& batch) {
      const at::AutoGradMode with_gradients(true);
      const at::Tensor position = batch[0].clone().requires_grad_();
      return torch::autograd::grad({model(position).square().sum()}, {position})[0].sum();
    };
    run.observe("force", validate_on(model, force, Batch{column(run, {2})}));
    run.observe("gradients left on the weight", model->weight.grad().defined() ? 1 : 0);
  };

  Check& check = failure.add("gradients_can_be_turned_on", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("force", 36);
    expect.equal("gradients left on the weight", 0);
  };
  check.reported = [=](Run& run) {
    scenario(run, [](nn::Linear& model, const std::function<at::Tensor(const Batch&)>& force, const Batch& batch) {
      const c10::InferenceMode inference;
      model->eval();
      return force(batch).item<double>();
    });
  };
  check.symptom = {.error = "does not require grad"};
  check.fixed = [=](Run& run) {
    scenario(run, [&](nn::Linear& model, const LossFunction& force, const Batch& batch) {
      SGD optimizer(model->named_parameters());
      return trainer_for(run, *model, optimizer, force).validate(std::vector<Batch>{batch}).metrics.at("loss");
    });
  };
}

}  // namespace ampguard::harness

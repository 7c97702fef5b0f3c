#include "harness/case.h"

namespace ampguard::harness {
namespace {

// Keeps fp32 moments for an fp16 parameter, as fairseq's Adam does, and loads them as Python's optimizers do.
struct PythonAdam : torch::optim::Adam {
  PythonAdam(const at::Tensor& parameter, double lr) : torch::optim::Adam({parameter}, lr), weight(parameter) {}

  at::Tensor step(LossClosure closure = nullptr) override {
    const at::ScalarType narrow = weight.scalar_type();
    weight.set_data(weight.detach().to(at::kFloat));
    weight.mutable_grad() = weight.grad().to(at::kFloat);
    cast_moments_to_the_weights_type();
    at::Tensor loss = torch::optim::Adam::step(closure);
    weight.set_data(weight.detach().to(narrow));
    return loss;
  }
  void load(torch::serialize::InputArchive& archive) override {
    torch::optim::Adam::load(archive);
    cast_moments_to_the_weights_type();
  }
  void cast_moments_to_the_weights_type() {
    for (const auto& entry : state()) {
      auto& moments = dynamic_cast<torch::optim::AdamParamState&>(*entry.second);
      moments.exp_avg(moments.exp_avg().to(weight.scalar_type()));
      moments.exp_avg_sq(moments.exp_avg_sq().to(weight.scalar_type()));
    }
  }

  at::Tensor weight;
};

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/43706",
                    .symptom = "fp32 optimizer state for fp16 parameters loses its precision when it is loaded.",
                    .cause = "The loader casts each tensor of the state to its parameter's type."};
  static constexpr double kRate = 0.25;
  const auto save_and_load = [](Run& run, const auto& adam_for, const auto& step) {
    const Values tiny = {0x1p-10};  // Its second moment, about 1e-9, is 0 in fp16.
    const Scripted model(run, {1}, at::kHalf);
    auto before = adam_for(model);
    step(run, before, model.loss(tiny));
    run.remember("loaded state", adam_state(before));
    torch::save(before, run.path("adam.pt"));
    auto after = adam_for(model);
    torch::load(after, run.path("adam.pt"));
    run.observe("loaded state", adam_state(after));
    step(run, after, model.loss(tiny));
    run.observe("weight a step later", model.w);
  };

  Check& check = failure.add("the_state_stays_fp32", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.unchanged("loaded state");
    expect.values("weight a step later", {1 - (2 * kRate)});  // Each of Adam's steps on a steady gradient is the rate.
  };
  check.reported = [=](Run& run) {
    save_and_load(run, [](const Scripted& model) { return PythonAdam(model.w, kRate); }, plain_step);
  };
  check.symptom = {.violates = {"loaded state: first_moment", "loaded state: second_moment", "weight a step later"}};
  const auto our_adam = [](const Scripted& model) { return Adam(model.named_parameters(), {.lr = kRate}); };
  const auto with_a_scaler = [](Run& run, Adam& optimizer, const at::Tensor& loss) {
    GradScaler scaler(run.device());
    scaled_step(run, scaler, optimizer, loss);
  };
  check.fixed = [=](Run& run) { save_and_load(run, our_adam, with_a_scaler); };
  check.also.push_back({.name = "the report's own calls",
                        .arm = [=](Run& run) { save_and_load(run, our_adam, plain_step); },
                        .refusal = "with no loss scale"});
}

}  // namespace ampguard::harness

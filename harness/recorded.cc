#include "harness/recorded.h"

#include <torch/nn/module.h>

#include "harness/arm.h"

namespace ampguard::harness {

void Replay::operator()(ModuleRef model, const LossFunction& loss, const ReplayOptions& options) {
  model->to(device_);
  const ReplayResult result = recording_.replay(model, loss, options);
  Outcome& outcome = outcomes_.emplace_back();
  outcome.step = {.loss = result.losses.empty() ? std::nullopt : result.losses.back(),
                  .scale = options.scale.value_or(recording_.scale()),
                  .applied = !result.failure,
                  .grad_norm = result.grad_norm};
  if (!result.failure) return;
  outcome.exception = result.error;
  outcome.failure =
      c10::str("step ", recording_.step(), " of the recorded run ",
               result.failure == recording_.failure() ? "still fails" : "now fails in another way", " (",
               ampguard::to_string(*result.failure), "): ", recording_.explain(model, loss, options).text);
}

Check& add_recorded_failure(Case& failure, std::function<void(Replay&)> name_the_model, Where where) {
  Check& check = failure.add("no_longer_fails", Recipe::kStock, where);
  check.recorded = std::make_shared<RecordedRun>(RecordedRun{.file = {}, .name_the_model = std::move(name_the_model)});
  return check;
}

void attach_recording(Case& failure, const std::filesystem::path& case_file) {
  for (const Check& check : failure.checks) {
    if (check.recorded) check.recorded->file = std::filesystem::path(case_file).replace_extension(".safetensors");
  }
}

Judgement judge_recorded_failure(const Check& check, testing::BackendName backend) {
  std::vector<Replay::Outcome> outcomes;
  const auto arm = [&](Run& run) {
    const Recording recording(check.recorded->file);
    Replay replay(recording, run.device());
    check.recorded->name_the_model(replay);
    outcomes = replay.outcomes();
  };
  const ArmOutcome ran = run_arm(arm, backend, /*ranks=*/0, /*expected_to_hang=*/false);
  Judgement judgement{.status = Status::kRegressed,
                      .reason = ran.error.value_or(ran.trouble),
                      .fixed = {.steps = {}, .launches = ran.launches, .error = ran.error, .violations = {}},
                      .where = check.where,
                      .exception = ran.exception.value_or("")};
  if (judgement.reason.empty() && outcomes.empty()) judgement.reason = "the case does not call replay(model, loss)";
  for (const Replay::Outcome& outcome : outcomes) {
    judgement.fixed.steps.push_back(outcome.step);
    if (!judgement.reason.empty()) continue;
    judgement.reason = outcome.failure;
    judgement.exception = outcome.exception;
  }
  if (judgement.reason.empty()) judgement.status = Status::kVerified;
  return judgement;
}

}  // namespace ampguard::harness

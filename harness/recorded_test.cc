#include "harness/recorded.h"

#include <gmock/gmock.h>

#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/root_model.h"
#include "harness/listing.h"
#include "harness/registration.h"

namespace ampguard::harness {
namespace {

using ::testing::HasSubstr;

class RecordedCase : public testing::OnEachBackend {
 public:
  static constexpr std::array kBackends = testing::kAllBackends;

 protected:
  std::string obstacle() const override { return testing::obstacle_to(GetParam()); }

  static Case case_with(const std::function<void(Replay&)>& name_the_model, const char* file = kCaseFile) {
    Case failure{.report = {.symptom = "A gradient is NaN.", .cause = "It is a root of 0."}, .checks = {}};
    add_recorded_failure(failure, name_the_model);
    attach_recording(failure, file);
    return failure;
  }
  static Judgement judged(const Case& failure) { return judge(failure.checks.front(), GetParam()); }
  static Case case_with_epsilon(double epsilon, const char* file = kCaseFile) {
    return case_with(
        [epsilon](Replay& replay) {
          testing::RootModel model(at::kCPU);
          model.epsilon = epsilon;
          replay(model, model.loss_function());
        },
        file);
  }

  static constexpr const char* kCaseFile = "lib/testing/saved/recording_v1.cc";
};
AMPGUARD_RUN_ON_EACH_BACKEND(RecordedCase);

TEST_P(RecordedCase, IsRedUntilTheModelIsMended) {
  const Judgement red = judged(case_with_epsilon(0));
  EXPECT_EQ(red.status, Status::kRegressed);
  EXPECT_THAT(red.reason,
              HasSubstr("step 2 of the recorded run still fails (non_finite_gradient): In the backward pass, "
                        "SqrtBackward0"));
  const Case mended = case_with_epsilon(1e-3);
  EXPECT_EQ(judged(mended).status, Status::kVerified);
  EXPECT_EQ(flaw_in(mended), "");
  EXPECT_THAT(row_in_list("nightly/root", mended), HasSubstr("| none | A gradient is NaN. | recorded failure |"));
}

TEST_P(RecordedCase, IsRedWithNoReplayNoFileOrAnotherModel) {
  const auto another = [](Replay& replay) {
    torch::nn::Linear model(3, 1);
    replay(model, [&](const Batch& batch) { return model(batch[0]).mean(); });
  };
  for (const auto& [failure, reason] : {std::pair(case_with([](Replay& /*replay*/) {}), "does not call replay"),
                                        std::pair(case_with_epsilon(1e-3, "gone.cc"), "there is no such file"),
                                        std::pair(case_with(another), "recorded from another model")}) {
    EXPECT_EQ(judged(failure).status, Status::kRegressed);
    EXPECT_THAT(judged(failure).reason, HasSubstr(reason));
  }
}

}  // namespace
}  // namespace ampguard::harness

#include "harness/golden.h"

#include <gmock/gmock.h>

#include <cmath>
#include <fstream>
#include <sstream>

#include "ampguard/testing/scratch.h"
#include "harness/registration.h"

namespace ampguard::harness {
namespace {

namespace fs = std::filesystem;
using testing::BackendName;
using ::testing::HasSubstr;

class Golden : public ::testing::Test {
 protected:
  Golden() { fs::create_directories(folder); }
  ~Golden() override { fs::remove_all(folder); }

  // The result is the case as its program finds it when it starts.
  Case started() {
    Case failure;
    add_golden_run(failure, "run", [this](harness::Run& run) {
      for (const StepRecord& step : curve) run.record(step);
      *curve[1].loss += drift;
    });
    attach_curves(failure, folder / "model.cc");
    return failure;
  }
  void record() { record_curves(started(), folder / "model.cc", output); }
  Judgement judged() { return judge(started().checks.front(), BackendName::kCpu); }

  // The file is saved as an editor on Windows would save it.
  void as_if_recorded_elsewhere() const {
    testing::Json json = testing::Json::parse(std::ifstream(file));
    json["runs"]["run"]["cpu"]["environment"] = "another machine";
    std::ofstream(file) << "\xEF\xBB\xBF" << json << "\r\n";
  }

  const Curve original = {
      {2.0, 1024, true, 1.0 / 3}, {1.5, 1024, false, INFINITY}, {std::nullopt, 512, false, 0}, {1.0, 512, true, 4}};
  Curve curve = original;
  double drift = 0;
  fs::path folder = ::testing::TempDir() + "golden " + std::to_string(getpid());
  fs::path file = folder / "model.golden.json";
  std::ostringstream output;
};

TEST_F(Golden, IsRedUntilItIsRecorded) {
  EXPECT_EQ(flaw_in(started()), "");
  EXPECT_THAT(judged().reason, HasSubstr("--record"));
  record();
  EXPECT_EQ(judged().status, Status::kVerified);
  EXPECT_THAT(judged().reason, HasSubstr("bit for bit"));
  EXPECT_THAT(testing::contents_of(file), HasSubstr("\n     [1.5,1024.0,false,\"inf\"],\n"));
}

TEST_F(Golden, IsExactWhereItWasRecordedAndTolerantElsewhere) {
  struct Change {
    std::function<void(Curve&)> make;
    bool tolerated;
    std::string detail;
  };
  for (const Change& change :
       std::vector<Change>{{[](Curve& steps) { steps[3].loss = std::nextafter(1.0, 2.0); }, true,
                            "the loss is 1.0000000000000002 and was 1.0"},
                           {[](Curve& steps) { steps[3].loss = 1.011; }, false, "the loss"},
                           {[](Curve& steps) { steps[3].loss = NAN; }, false, "the loss"},
                           {[](Curve& steps) { steps[3].loss.reset(); }, false, "the loss"},
                           {[](Curve& steps) { steps[3].grad_norm = 3.81; }, true, "the gradient norm"},
                           {[](Curve& steps) { steps[3].grad_norm = 3.79; }, false, "the gradient norm"},
                           {[](Curve& steps) { steps[3].scale = 1024; }, true, "the scale"},
                           {[](Curve& steps) { steps[3].scale = 64; }, false, "the scale"},
                           {[](Curve& steps) { steps[3].applied = false; }, false, "is skipped and was applied"},
                           {[](Curve& steps) { steps.pop_back(); }, false, "has 3 steps and had 4"}}) {
    curve = original;
    record();
    change.make(curve);
    const Judgement here = judged();
    EXPECT_EQ(here.status, Status::kRegressed) << change.detail;
    EXPECT_EQ(here.parts_at, 4);
    EXPECT_EQ(here.reported.steps.size(), 4);
    EXPECT_THAT(here.reason, HasSubstr(change.detail));
    as_if_recorded_elsewhere();
    EXPECT_EQ(judged().status == Status::kVerified, change.tolerated) << change.detail;
  }
}

TEST_F(Golden, IsHeldToItsReferenceAlsoWhenItIsRecorded) {
  record();
  const std::string before = testing::contents_of(file);
  std::ofstream(folder / "model.reference.json") << R"({"format": 1, "runs": {"run": {"environment": "a peer",
      "steps": [[2, 1, true, 0.333], [1.5, 1, false, "inf"], [null, 1, false, 0], [1.1, 1, true, 4]]}}})";
  EXPECT_THAT(judged().reason, HasSubstr("parts from the curve of a peer at step 4"));
  EXPECT_THAT([&] { record(); }, ::testing::ThrowsMessage<c10::Error>(HasSubstr("parts from its reference at step 4")));
  EXPECT_EQ(testing::contents_of(file), before);
  curve[3].loss = 1.1;
  record();
  EXPECT_EQ(judged().status, Status::kVerified);
}

TEST_F(Golden, RecordsNoRunThatDoesNotRepeatOrAppliesNothing) {
  drift = 1e-9;
  EXPECT_THAT([&] { record(); }, ::testing::ThrowsMessage<c10::Error>(HasSubstr("a second run differs at step 2")));
  for (StepRecord& step : curve) step.applied = false;
  EXPECT_THAT([&] { record(); }, ::testing::ThrowsMessage<c10::Error>(HasSubstr("no applied step")));
  EXPECT_FALSE(exists(file));
}

// Never write that text again: it stands for the recordings that users have stored.
TEST_F(Golden, ReadsFormat1AndKeepsTheBackEndsThatItCannotRun) {
  std::ofstream(file) << R"({"format": 1, "runs": {"run": {"a back end elsewhere": {"environment": "a GPU", "steps": [
      [2.001, 2048.0, true, 0.33], [1.5, 2048.0, false, "nan"], [null, 1024.0, false, 0.0], [1.0, 1024.0, true, 4.0]]}}}})";
  EXPECT_EQ(judged().status, Status::kVerified);
  record();
  EXPECT_THAT(testing::contents_of(file), HasSubstr("[2.001,2048.0,true,0.33]"));
}

TEST_F(Golden, NamesAFileThatItCannotUse) {
  for (const char* content : {"", "<<<<<<< HEAD", R"({"format": 2})", R"({"format": 1, "runs": {"renamed": {}}})"}) {
    std::ofstream(file) << content;
    EXPECT_THAT([&] { started(); },
                ::testing::ThrowsMessage<c10::Error>(HasSubstr("model.golden.json cannot be used")));
  }
}

}  // namespace
}  // namespace ampguard::harness

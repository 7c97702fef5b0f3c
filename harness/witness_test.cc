#include "harness/witness.h"

#include <gmock/gmock.h>
#include <torch/types.h>

#include <fstream>

#include "ampguard/testing/reference.h"
#include "ampguard/testing/scratch.h"
#include "harness/judge.h"
#include "harness/listing.h"
#include "harness/registration.h"

namespace ampguard::harness {
namespace {

using testing::BackendName;
using ::testing::HasSubstr;
using testing::Json;

Arm observing(double answer) {
  return [=](Run& run) {
    run.observe("answer", answer);
    run.observe("parts", NamedTensors{{"zeros", at::zeros({2, 2})}, {"odd", run.tensor({NAN, 2})}});
  };
}

// This fixture has a modelled check that answers 41 for 42, and a record that agrees with it.
class Witnessed : public ::testing::Test {
 protected:
  Witnessed() {
    check.expect = [](Expect& expect) { expect.equal("answer", 42); };
    check.reported = observing(41);
    check.symptom = {.violates = {"answer"}};
    check.fixed = observing(42);
  }

  Json& rank() { return record["bad"]["checks"]["answer"][0]; }

  Judgement judged(BackendName backend = BackendName::kCpu) {
    const testing::Scratch scratch;
    std::ofstream(folder / "case.json") << record;
    attach_witness(failure, folder / "case.cc");
    return judge(check, backend);
  }

  void expect_red(Status status, const std::string& reason) {
    const Judgement judgement = judged();
    EXPECT_EQ(to_string(judgement.status), to_string(status));
    EXPECT_THAT(judgement.reason, HasSubstr(reason));
  }

  std::filesystem::path folder = testing::folder_of_this_test_program();
  Case failure{.report = {.url = "https://example.org/7", .symptom = "Off by one.", .cause = "Sums."}, .checks = {}};
  Check& check = failure.add("answer", Recipe::kModelled);
  Json record = Json::parse(R"({"format": 1, "good": {"release": "sums 2"}, "bad": {"release": "sums 1", "checks": {
    "answer": [{"error": "", "hung": false, "observed": {
      "answer": {"values": {"": 41}, "absolute": 0, "relative": 1e-6},
      "parts": {"values": {"zeros": 0, "odd": ["nan", 2]}, "absolute": 0, "relative": 0}}}]}}})");
};

TEST_F(Witnessed, NamesItsReleasesInTheList) {
  check.no_witness = "it needs a GPU";
  EXPECT_EQ(evidence_of(check), "modelled");
  EXPECT_THAT(row_in_list("family/name", failure), HasSubstr("| modelled, because it needs a GPU |"));
  EXPECT_EQ(judged().status, Status::kVerified);
  EXPECT_THAT(row_in_list("family/name", failure), HasSubstr("| witnessed on sums 1, and mended in sums 2 |"));
  EXPECT_THAT(flaw_in(failure), HasSubstr("has a witness, and says why it has none"));
}

TEST_F(Witnessed, IsNotReproducedWithAnotherWrongValue) {
  check.reported = observing(41.00001);
  EXPECT_EQ(judged().status, Status::kVerified);
  check.reported = observing(40);
  expect_red(Status::kNotReproduced, "disagrees with its witness:\n  answer (rank 0)");
}

TEST_F(Witnessed, ComparesEachPartThatWasRecorded) {
  rank()["observed"]["parts"]["values"] = Json::parse(R"({"zeros": 1, "odd": [0, 2], "third": 0})");
  for (const char* line : {"parts: zeros", "parts: odd", "parts: third (rank 0): only the witness observes it"}) {
    expect_red(Status::kNotReproduced, line);
  }
}

TEST_F(Witnessed, HasToHaveSeenTheSymptom) {
  rank()["observed"].erase("answer");
  expect_red(Status::kNotReproduced, "the witness observes none of the values that are wrong");
  rank()["hung"] = true;
  expect_red(Status::kNotReproduced, "only the witness hung");
  record["bad"]["checks"]["answer"].push_back(Json(rank()));
  expect_red(Status::kNotReproduced, "the witness ran in 2 processes");
}

TEST_F(Witnessed, HasToHaveSeenTheSameError) {
  rank()["error"] = "too many";
  expect_red(Status::kNotReproduced, "the witness's error is 'too many'");
  rank()["observed"] = Json::object();
  check.reported = [](harness::Run& /*run*/) { throw std::runtime_error("too few"); };
  check.symptom = {.error = "too few"};
  expect_red(Status::kNotReproduced, "the witness's error is 'too many'");
  rank()["error"] = "far too few";
  EXPECT_EQ(judged().status, Status::kVerified);
}

TEST_F(Witnessed, RefusesAMissingRecordAndOneOfAnotherCheck) {
  const testing::Scratch scratch;
  std::ofstream(folder / "case.py") << "";
  const auto error_with = [](const char* part) { return ::testing::ThrowsMessage<c10::Error>(HasSubstr(part)); };
  EXPECT_THAT([&] { attach_witness(failure, folder / "case.cc"); }, error_with("has no record"));
  check.name = "renamed";
  EXPECT_THAT([&] { judged(); }, error_with("'answer', which is not one of its checks"));
}

TEST_F(Witnessed, HoldsEveryOtherWayToTheExpectationOrToItsRefusal) {
  const Arm refusing = [](harness::Run& /*run*/) { throw std::runtime_error("not in that order"); };
  const Arm warning = [](harness::Run& run) {
    TORCH_WARN("not in that order");
    observing(40)(run);
  };
  check.also = {{.name = "right", .arm = observing(42)}, {.name = "refused", .arm = refusing, .refusal = "order"}};
  EXPECT_EQ(judged().status, Status::kVerified);
  for (const Way& way : {Way{.name = "this", .arm = observing(40)}, Way{.name = "this", .arm = refusing},
                         Way{.name = "this", .arm = refusing, .refusal = "another cause"},
                         Way{.name = "this", .arm = observing(42), .refusal = "order"},
                         Way{.name = "this", .arm = warning}, Way{.name = "this", .arm = warning, .refusal = "order"},
                         Way{.name = "this", .arm = [](harness::Run& /*run*/) {}}}) {
    check.also = {way};
    expect_red(Status::kRegressed, "by way of this:");
  }
}

TEST_F(Witnessed, DoesNotApplyWithoutTheCudaTensorsThatItNeeds) {
  check.needs_cuda_tensors = true;
  EXPECT_EQ(judged(BackendName::kCpu).status, Status::kDoesNotApply);
  EXPECT_EQ(judged(BackendName::kEmulated).status, Status::kDoesNotApply);
  EXPECT_EQ(judged(BackendName::kSimulated).status,
            simulator::obstacle().empty() ? Status::kVerified : Status::kNotRun);
}

}  // namespace
}  // namespace ampguard::harness

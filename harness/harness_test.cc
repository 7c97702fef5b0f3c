#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>
#include <torch/types.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "ampguard/optim/optimizers.h"
#include "ampguard/testing/on_ranks.h"
#include "ampguard/testing/reference.h"
#include "ampguard/testing/rnn_watch.h"
#include "harness/listing.h"
#include "harness/loops.h"
#include "harness/record.h"
#include "harness/registration.h"
#include "harness/ways.h"

namespace ampguard::harness {
namespace {

using testing::BackendName;
using ::testing::HasSubstr;

Arm observing(double answer, double other = 0) {
  return [=](Run& run) {
    run.record({.loss = NAN, .scale = 8, .applied = true, .stock_optimizer = true});
    run.observe("answer", answer);
    run.observe("other", other);
  };
}

Arm throwing(const std::string& message) {
  return [=](Run& /*run*/) { throw std::runtime_error(message); };
}

Check sound_check() {
  return {.name = "answer",
          .expect =
              [](Expect& expect) {
                expect.equal("answer", 42);
                expect.below("other", 1);
              },
          .reported = observing(41),
          .symptom = {.violates = {"answer"}},
          .fixed = observing(42)};
}

Report some_report() { return {.url = "https://example.org/7", .symptom = "off by one", .cause = "arithmetic"}; }

// This function judges the sound check with one thing changed.
Judgement judged(const std::function<void(Check&)>& change, BackendName backend = BackendName::kCpu) {
  Check check = sound_check();
  change(check);
  return judge(check, backend);
}

void expect_red(const Judgement& judgement, Status status, const std::string& message) {
  EXPECT_EQ(to_string(judgement.status), to_string(status));
  EXPECT_NONFATAL_FAILURE(conclude_test(some_report(), judgement, BackendName::kCpu), message);
  EXPECT_NONFATAL_FAILURE(conclude_test(some_report(), judgement, BackendName::kCpu), "report: https://example.org/7");
}

TEST(Harness, VerifiesASoundCheck) { EXPECT_EQ(judge(sound_check(), BackendName::kCpu).status, Status::kVerified); }

TEST(Harness, PointsAtTheLineOfTheExpectationThatFailed) {
  const auto line_blamed = [](const Judgement& judgement) {
    ::testing::TestPartResultArray results;
    const ::testing::ScopedFakeTestPartResultReporter intercept(&results);
    conclude_test(some_report(), judgement, BackendName::kCpu);
    return c10::str(results.GetTestPartResult(0).file_name(), ":", results.GetTestPartResult(0).line_number());
  };
  Case failure;
  const std::string line_of_check = c10::str(__FILE__, ":", __LINE__ + 1);
  Check& check = failure.add("answer", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.same("answer", "other"); };
  const std::string line_of_expectation = c10::str(__FILE__, ":", __LINE__ - 1);
  check.reported = check.fixed = observing(1, 2);
  EXPECT_EQ(line_blamed(judge(check, BackendName::kCpu)), line_of_expectation);
  check.fixed = throwing("no");
  EXPECT_EQ(line_blamed(judge(check, BackendName::kCpu)), line_of_check);
}

TEST(Harness, ListsACaseWithItsTextEscaped) {
  Case failure;
  failure.report = {.url = "https://example.org/(a)|b", .symptom = "A | bar,\n<b>, [x](y) and \\n.", .cause = "None."};
  failure.add("first", Recipe::kModelled);
  failure.add("second", Recipe::kStock).fixed_upstream_in = {2, 5};
  EXPECT_EQ(row_in_list("family/name", failure),
            R"(| [`name`](../../cases/family/name.cc) | [example.org](https://example.org/%28a%29%7Cb) | )"
            R"(A \| bar, \<b\>, \[x\](y) and \\n. | stock before 2.5; modelled |)");
  failure.report.url = "javascript:1";
  EXPECT_THROW(row_in_list("family/name", failure), c10::Error);
  failure.report.url = "";
  EXPECT_THROW(row_in_list("family/name", failure), c10::Error);
}

TEST(Harness, IsRedWhenTheReportedArmPasses) {
  expect_red(judged([](Check& check) { check.reported = observing(42); }), Status::kNotReproduced, "proves nothing");
}

TEST(Harness, IsRedWhenTheReportedArmFailsInAnotherWay) {
  expect_red(judged([](Check& check) { check.reported = observing(42, 5); }), Status::kNotReproduced,
             "expected 'answer' to be wrong");
  expect_red(judged([](Check& check) { check.reported = observing(41, 5); }), Status::kNotReproduced,
             "other: expected below 1, actual 5");
  expect_red(judged([](Check& check) { check.reported = throwing("typo"); }), Status::kNotReproduced, "threw: typo");
  expect_red(judged([](Check& check) { check.reported = [](harness::Run& /*run*/) {}; }), Status::kNotReproduced,
             "never observed");
  expect_red(judged([](Check& check) { check.symptom.shows = [](Expect& shown) { shown.equal("answer", 40); }; }),
             Status::kNotReproduced, "expected 40, actual 41");
}

TEST(Harness, MatchesAnErrorByItsMessage) {
  const auto reporting = [](const Arm& arm) {
    return judged([&](Check& check) {
      check.reported = arm;
      check.symptom = {.error = "no inf checks"};
    });
  };
  EXPECT_EQ(reporting(throwing("saw no inf checks")).status, Status::kVerified);
  expect_red(reporting(throwing("out of memory")), Status::kNotReproduced, "out of memory");
  expect_red(reporting(observing(41)), Status::kNotReproduced, "expected an error");
}

TEST(Harness, IsRedWhenTheFixedArmFailsAndSaysWhere) {
  expect_red(judged([](Check& check) { check.fixed = observing(43); }), Status::kRegressed,
             "after step 1, answer: expected 42, actual 43");
  expect_red(judged([](Check& check) { check.fixed = observing(42, NAN); }), Status::kRegressed, "actual nan");
  expect_red(judged([](Check& check) { check.fixed = throwing("boom"); }), Status::kRegressed, "threw: boom");
}

TEST(Harness, IsRedWhenTheExpectationComparesNothing) {
  expect_red(judged([](Check& check) { check.expect = [](Expect& /*expect*/) {}; }), Status::kRegressed,
             "compares nothing");
}

TEST(Harness, WantsOurKernelsLaunchedOnTheEmulator) {
  const auto recording = [](const std::vector<StepRecord>& steps) {
    return judged(
        [&](Check& check) {
          check.fixed = [&](harness::Run& run) {
            for (const StepRecord& step : steps) run.record(step);
            run.observe("answer", 42);
            run.observe("other", 0);
          };
        },
        BackendName::kEmulated);
  };
  const StepRecord skipped = {.loss = 1, .applied = false};
  const StepRecord stock = {.loss = 1, .applied = true, .stock_optimizer = true};
  EXPECT_EQ(recording({}).status, Status::kVerified);
  EXPECT_EQ(recording({stock}).status, Status::kVerified);
  expect_red(recording({skipped}), Status::kRegressed, "launches of all three kernels");
  expect_red(recording({stock, skipped}), Status::kRegressed, "launches of all three kernels");
  const Judgement stepping = judged(
      [](Check& check) {
        check.fixed = [](harness::Run& run) {
          const at::Tensor weight = torch::ones({3}, torch::requires_grad());
          SGD optimizer({{"weight", weight}});
          plain_step(run, optimizer, weight.sum());
          observing(42)(run);
        };
      },
      BackendName::kEmulated);
  EXPECT_EQ(stepping.status, Status::kVerified);
  EXPECT_EQ(stepping.fixed.launches.commit_launches, 1);
  EXPECT_FALSE(stepping.fixed.steps.front().stock_optimizer);
}

TEST(Harness, KnowsTheStepsOfAStockOptimizerInEveryLoop) {
  for (const OurAdapter& way : kOurAdapters) {
    harness::Run run(at::kCPU);
    Scripted model(run, {0});
    const auto loop = way.start(run, model, model.loss_function());
    loop->train_batch(gradient({1}));
    torch::optim::Optimizer* optimizer = &loop->optimizer();
    plain_step(run, *optimizer, model.loss({1}));
    GradScaler scaler(run.device());
    scaled_step(run, scaler, *optimizer, model.loss({1}));
    EXPECT_EQ(std::ranges::count(run.steps(), way.stock, &StepRecord::stock_optimizer), 3) << way.name();
  }
}

TEST(Harness, HoldsOnlyAWayThatMayDifferToAnyListedResult) {
  const auto status_with = [](double of_the_fixed_arm, double of_the_way, bool may_differ) {
    const auto giving = [](double weight) { return [=](harness::Run& run) { run.observe("weight", weight); }; };
    const auto set_up = [&](Check& check) {
      check.expect = [](Expect& expect) { expect.one_of("weight", {{1}, {2}}); };
      check.reported = giving(3);
      check.symptom = {.violates = {"weight"}};
      check.fixed = giving(of_the_fixed_arm);
      check.also = {{.name = "another way", .arm = giving(of_the_way), .leeway = {.any_listed_result = may_differ}}};
    };
    return judged(set_up).status;
  };
  EXPECT_EQ(status_with(1, 2, /*may_differ=*/true), Status::kVerified);
  EXPECT_EQ(status_with(1, 3, /*may_differ=*/true), Status::kRegressed);
  EXPECT_EQ(status_with(1, 2, /*may_differ=*/false), Status::kRegressed);
  EXPECT_EQ(status_with(2, 2, /*may_differ=*/true), Status::kRegressed);
}

TEST(Harness, TakesOnlyWholeNamesForWhatIsViolated) {
  const auto naming = [](const std::vector<std::string>& entries) {
    const auto state = [](double weight, double bias) {
      return NamedTensors{
          {"weight", at::scalar_tensor(weight)}, {"bias", at::scalar_tensor(bias)}, {"mask", at::ones({})}};
    };
    return judged([&](Check& check) {
      check.expect = [=](Expect& expect) { expect.equal("final state", state(0, 0)); };
      check.reported = [=](harness::Run& run) { run.observe("final state", state(1, 1)); };
      check.symptom = {.violates = entries};
      check.fixed = [=](harness::Run& run) { run.observe("final state", state(0, 0)); };
    });
  };
  EXPECT_EQ(naming({"final state"}).status, Status::kVerified);
  EXPECT_EQ(naming({"final state: weight", "final state: bias"}).status, Status::kVerified);
  expect_red(naming({"final state: weight"}), Status::kNotReproduced, "bias: expected 0, actual 1");
  for (const char* entry : {"state", "final", "weight", "final state: w", "final state: mask"}) {
    expect_red(naming({"final state", entry}), Status::kNotReproduced,
               "but the arm violates 'final state: bias', 'final state: weight'. An entry");
  }
}

TEST(Harness, SaysHowTheBoundOfAToleranceWasMade) {
  const at::Tensor expected = torch::tensor({3.0, 4.0}, at::kDouble);
  const at::Tensor actual = torch::tensor({3.0, 4.5}, at::kDouble);
  EXPECT_THAT(testing::difference(actual, expected, {.absolute = 0.1, .relative = 0.05}),
              HasSubstr("off by 0.5, and may be off by 0.3 = .absolute 0.1 + .relative 0.05 * |4|"));
  EXPECT_THAT(testing::difference(actual, expected, {.relative_l2_error = 0.09}),
              HasSubstr("the relative L2 error is 0.1, and .relative_l2_error is 0.09"));
  EXPECT_EQ(testing::difference(actual, expected, {.relative_l2_error = 0.11}), "");
  EXPECT_THAT(testing::difference(expected + 1e-12, expected), HasSubstr("no Tolerance was given"));
}

TEST(Harness, RecordsTheExceptionThatEndedTheFixedArmOrAnotherWay) {
  const auto exception_with = [](const std::function<void(Check&)>& change) {
    const Case whole = {.report = some_report(), .checks = {sound_check()}};
    return testing::Json::parse(
        make_record("a/b", whole, whole.checks[0], BackendName::kCpu, judged(change)))["exception"];
  };
  EXPECT_EQ(exception_with([](Check& check) { check.fixed = throwing("boom"); }), "boom");
  EXPECT_EQ(exception_with([](Check& check) { check.reference = throwing("boom"); }), "boom");
  EXPECT_EQ(exception_with([](Check& check) { check.reported = throwing("boom"); }), "");
  const Way refused = {.name = "refused", .arm = throwing("not so"), .refusal = "not so"};
  EXPECT_EQ(exception_with([&](Check& check) { check.also = {refused}; }), "");
  EXPECT_EQ(exception_with([&](Check& check) { check.also = {refused, {.name = "other", .arm = throwing("boom")}}; }),
            "boom");
  EXPECT_EQ(exception_with([](Check& check) {
              check.ranks = 2;
              check.fixed = throwing("boom");
            }),
            "boom");
}

// With no GPU the operator cannot run, so this test plays what LibTorch's dispatcher would announce.
TEST(Harness, NoticesCudnnNotRunningOrRepacking) {
  const auto announce = [](const at::Tensor& flat_weights) {
    const std::vector<c10::IValue> inputs = {0, 0, 0, flat_weights};
    RECORD_FUNCTION("aten::_cudnn_rnn", c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
  };
  const testing::RnnWatch watch;
  EXPECT_THAT(watch.complaint(), HasSubstr("never ran"));
  announce(torch::ones({1}));
  EXPECT_EQ(watch.complaint(), "");
  announce({});
  EXPECT_THAT(watch.complaint(), HasSubstr("repack the weights in 1 of 2 calls"));
}

TEST(Harness, AllowsAnUpstreamFixOnlyFromItsVersion) {
  const auto mended_in = [](int major, Recipe recipe) {
    return judged([&](Check& check) {
             check.reported = observing(42);
             check.recipe = recipe;
             check.fixed_upstream_in = {major, 0};
           })
        .status;
  };
  EXPECT_EQ(mended_in(2, Recipe::kStock), Status::kFixedUpstream);
  EXPECT_EQ(mended_in(99, Recipe::kStock), Status::kNotReproduced);
  EXPECT_EQ(mended_in(2, Recipe::kModelled), Status::kNotReproduced);
}

TEST(Harness, IsRedWhenUpstreamHasBroughtABugBack) {
  expect_red(judged([](Check& check) { check.fixed_upstream_in = {2, 5}; }), Status::kRegressed,
             "has brought back a bug that was mended in 2.5");
  EXPECT_EQ(judged([](Check& check) { check.fixed_upstream_in = {99, 0}; }).status, Status::kVerified);
}

TEST(Harness, IsRedOnceAnOpenCheckPasses) {
  expect_red(judged([](Check& check) { check.open = "no fix yet"; }), Status::kRegressed, "remove the mark");
  const Judgement still_open = judged([](Check& check) {
    check.open = "no fix yet";
    check.fixed = observing(41);
  });
  EXPECT_EQ(still_open.status, Status::kOpen);
}

TEST(Harness, SkipsWhatCannotRunUnlessCudaIsRequired) {
  const auto outcome_when = [](const char* required, BackendName backend = BackendName::kCuda) {
    setenv("AMPGUARD_REQUIRE_CUDA", required, /*overwrite=*/1);
    ::testing::TestPartResultArray results;
    const ::testing::ScopedFakeTestPartResultReporter intercept(&results);
    conclude_test(some_report(), {.status = Status::kNotRun, .reason = "no GPU"}, backend);
    return results.GetTestPartResult(0).type();
  };
  EXPECT_EQ(outcome_when("0"), ::testing::TestPartResult::kSkip);
  EXPECT_EQ(outcome_when("1"), ::testing::TestPartResult::kFatalFailure);
  EXPECT_EQ(outcome_when("1", BackendName::kSimulated), ::testing::TestPartResult::kSkip);
}

TEST(Harness, FailsAnArmInWhichTheSimulatorFindsSomething) {
  if (!simulator::obstacle().empty()) GTEST_SKIP() << simulator::obstacle();
  const auto racing = [](double answer) {
    return [=](harness::Run& run) {
      at::ones({1}, run.device()).to(at::kCPU, at::kFloat, /*non_blocking=*/true).neg();
      observing(answer)(run);
    };
  };
  for (const int ranks : {0, 2}) {
    const auto with = [&](Arm Check::* arm, double answer) {
      return judged(
          [&](Check& check) {
            check.ranks = ranks;
            check.*arm = racing(answer);
          },
          BackendName::kSimulated);
    };
    const Judgement in_fixed = with(&Check::fixed, 42);
    const Judgement in_reported = with(&Check::reported, 41);
    if (testing::is_a_rank()) continue;
    expect_red(in_fixed, Status::kRegressed, "has not waited for a write by aten::copy_");
    expect_red(in_reported, Status::kNotReproduced, "has not waited for a write by aten::copy_");
  }
}

TEST(Harness, NeverTakesSimulatedDevicesForGpus) {
  if (!simulator::obstacle().empty()) GTEST_SKIP() << simulator::obstacle();
  const simulator::Scope devices;
  EXPECT_EQ(judge(sound_check(), BackendName::kCuda).status, Status::kNotRun);
  const Case whole = {.report = some_report(), .checks = {sound_check()}};
  EXPECT_THAT(make_record("a/b", whole, whole.checks[0], BackendName::kSimulated, {}), HasSubstr("\"gpus\":[]"));
}

TEST(Harness, JudgesEveryRank) {
  const auto on_two_ranks = [](double second_answer) {
    return judged([&](Check& check) {
      check.ranks = 2;
      check.fixed = [=](harness::Run& run) { observing(run.rank() == 1 ? second_answer : 42)(run); };
    });
  };
  EXPECT_EQ(on_two_ranks(42).status, Status::kVerified);
  expect_red(on_two_ranks(43), Status::kRegressed, "after step 1, answer: expected 42, actual 43 (rank 1)");
}

TEST(Harness, BlamesTheArmInWhichASharedJobHasCrashed) {
  const auto crashing_in = [](Arm Check::* arm) {
    return judged([&](Check& check) {
      check.ranks = 2;
      check.*arm = [](harness::Run& /*run*/) { std::_Exit(EXIT_FAILURE); };
    });
  };
  expect_red(crashing_in(&Check::reported), Status::kNotReproduced, "the job failed");
  expect_red(crashing_in(&Check::fixed), Status::kRegressed, "the job failed");
}

TEST(Harness, TellsAHangFromOtherEndings) {
  const auto reporting = [](const Arm& arm) {
    return judged([&](Check& check) {
      check.ranks = 2;
      check.reported = arm;
      check.symptom = {.hangs = true};
    });
  };
  const auto waits_alone = [](harness::Run& run) {
    if (run.rank() == 0) run.ranks()->collectives().all_reduce(torch::ones({1})).wait();
  };
  EXPECT_EQ(reporting(waits_alone).status, Status::kVerified);
  expect_red(reporting(throwing("typo")), Status::kNotReproduced, "expected a hang");
  const auto only_says_so = [](harness::Run& /*run*/) { std::puts("timed out after 1.5 s in all_reduce."); };
  expect_red(reporting(only_says_so), Status::kNotReproduced, "expected a hang");
  expect_red(reporting([](harness::Run& /*run*/) { std::_Exit(3); }), Status::kNotReproduced, "the job failed");
}

TEST(Harness, RefusesAnIncompleteCase) {
  EXPECT_EQ(flaw_in({some_report(), {sound_check()}}), "");
  EXPECT_THAT(flaw_in({some_report(), {}}), HasSubstr("no checks"));
  EXPECT_THAT(flaw_in({{}, {sound_check()}}), HasSubstr("a symptom and a cause"));
  EXPECT_EQ(flaw_in({{.url = "", .symptom = "a private one", .cause = "ours"}, {sound_check()}}), "");
  EXPECT_EQ(flaw_in({{.ticket = "ML-412", .symptom = "a private one", .cause = "ours"}, {sound_check()}}), "");
  EXPECT_THAT(flaw_in({{.url = "ML-412", .symptom = "a private one", .cause = "ours"}, {sound_check()}}),
              HasSubstr("'ML-412', is not an http or https address. A ticket's number goes in .ticket."));
  EXPECT_THAT(flaw_in({some_report(), {sound_check(), sound_check()}}), HasSubstr("twice"));
  Check vague = sound_check();
  vague.symptom = {};
  EXPECT_THAT(flaw_in({some_report(), {vague}}), HasSubstr("symptom"));
}

TEST(Harness, RecordsStepsAndEnvironment) {
  const Check check = sound_check();
  const auto record = testing::Json::parse(
      make_record("family/name", {some_report(), {check}}, check, BackendName::kCpu, judge(check, BackendName::kCpu)));
  EXPECT_EQ(record["format"], 3);
  EXPECT_EQ(record["status"], "verified");
  EXPECT_EQ(record["report"]["ticket"], "");
  EXPECT_EQ(record["fixed"]["steps"].dump(), R"([["nan",8.0,true,null]])");
  EXPECT_EQ(record["reported"]["violations"][0], "answer: expected 42, actual 41");
  EXPECT_THAT(record["environment"]["libtorch"].get<std::string>(), ::testing::StartsWith("2."));
  EXPECT_THAT(record["environment"]["compiler"].get<std::string>(),
              ::testing::MatchesRegex("(clang|gcc) [0-9]+[.][0-9]+[.][0-9]+"));
  EXPECT_THAT(record["environment"]["flags"].get<std::string>(), ::testing::Not(HasSubstr("-Wall")));
  EXPECT_THAT(record["date"].get<std::string>(), ::testing::MatchesRegex("20[0-9-]{8}T[0-9:]{8}Z"));
}

}  // namespace
}  // namespace ampguard::harness

// These tests start this program again as a red case, and look at what it prints and at its XML file.
#include "harness/console.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <reproc++/run.hpp>

#include "ampguard/testing/on_ranks.h"
#include "ampguard/testing/scratch.h"
#include "harness/registration.h"

namespace ampguard::harness {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr const char* kIsTheRedCase = "AMPGUARD_IS_THE_RED_CASE";

Arm observing_fifty(double value) {
  return [value](Run& run) {
    TORCH_WARN("a long warning", std::string(50, '\n'));
    for (int index = 0; index < 50; ++index) run.observe(c10::str("value ", index), value);
  };
}

// Ten checks of the case are red in fifty values, one is green, and one crashes. A plain test throws.
bool register_red_case() noexcept {
  static Case failure{.report = {.ticket = "ML-1", .symptom = "It is off.", .cause = "Sums."}, .checks = {}};
  const auto add = [](const std::string& name, Arm fixed) {
    Check& check = failure.add(name, Recipe::kStock);
    check.expect = [](Expect& expect) {
      for (int index = 0; index < 50; ++index) expect.equal(c10::str("value ", index), 1);
    };
    check.reported = [](Run& /*run*/) { TORCH_CHECK(false, "as reported"); };
    check.symptom = {.error = "as reported"};
    check.fixed = std::move(fixed);
  };
  for (int index = 0; index < 10; ++index) add(c10::str("red_", index), observing_fifty(2));
  add("green", observing_fifty(1));
  add("crashes", [](Run& /*run*/) { std::abort(); });
  register_case("cases/family/name.cc", failure);
  struct Throws : ::testing::Test {
    void TestBody() override { TORCH_CHECK(false, "out of luck"); }
  };
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): Running out of memory here should end the program.
  ::testing::RegisterTest("Plain", "Throws", nullptr, nullptr, __FILE__, __LINE__, [] { return new Throws; });
  print_briefly("family/name");
  return true;
}

[[maybe_unused]] const bool kRegistered = std::getenv(kIsTheRedCase) != nullptr && register_red_case();

class RedCase : public ::testing::Test {
 protected:
  std::string output_of(const std::string& filter, const std::string& bazel_target = "//cases:family/name") {
    testing::Variables variables = testing::variables_for_a_subprocess();
    variables[kIsTheRedCase] = "1";
    variables["TEST_TARGET"] = bazel_target;
    variables["AMPGUARD_REQUIRE_CUDA"] = "0";
    const std::filesystem::path log = scratch / "log";
    std::filesystem::remove(log);
    reproc::options options;
    options.env = {.behavior = reproc::env::empty, .extra = variables};
    options.redirect.out.path = log.c_str();
    options.redirect.err.type = reproc::redirect::stdout_;
    const std::vector<std::string> command = {std::filesystem::read_symlink("/proc/self/exe"),
                                              "--gtest_filter=" + filter, "--gtest_output=xml:" + xml.string()};
    status = reproc::run(command, options).first;
    return testing::contents_of(log);
  }

  testing::Scratch scratch;
  std::filesystem::path xml = scratch / "test.xml";
  int status = 0;
};

// Bazel adds about 40 lines to two such logs, and the whole has to stay under 60.
TEST_F(RedCase, PrintsAtMostEightLinesAndKeepsTheRestInItsXml) {
  const std::string output = output_of("*.red_*:*.green/*");
  EXPECT_EQ(status, 1);
  EXPECT_LE(std::ranges::count(output, '\n'), 8) << output;
  EXPECT_THAT(output, ::testing::ContainsRegex("^[^ ]*console_test.cc:[0-9]+: red_0 on cpu, emulated.*: regressed"));
  EXPECT_THAT(output, HasSubstr("value 0: expected 1, actual 2"));
  EXPECT_THAT(output, HasSubstr(", red_8, red_9\n"));
  EXPECT_THAT(output, HasSubstr(": tools/bazel test //cases:family/name --test_filter='*.red_0/cpu'\n"));
  EXPECT_THAT(testing::contents_of(xml),
              ::testing::AllOf(HasSubstr("value 49: expected 1"), HasSubstr("a long warning")));
}

TEST_F(RedCase, PrintsEveryDetailWhenItIsRerun) {
  const std::string output = output_of("*.red_0/cpu", /*bazel_target=*/"");
  for (const char* part :
       {"value 49: expected 1", "a long warning", "ticket: ML-1", "' --gtest_filter='*.red_0/cpu'"}) {
    EXPECT_THAT(output, HasSubstr(part));
  }
}

// CTest and the offline runner take a line that begins with "not run: " for a skip, so a red case must print none.
TEST_F(RedCase, SaysWhatWasNotRunOnlyIfNothingIsRed) {
  const std::string output = output_of("*.green/*");
  EXPECT_EQ(status, 0);
  EXPECT_THAT(output, ::testing::ContainsRegex("^green on cpu, emulated.*: verified\n.*\nnot run: "));
  EXPECT_THAT(output_of("*.green/*:*.red_0/*"), Not(HasSubstr("not run: ")));
}

TEST_F(RedCase, NamesTheCheckInWhichItCrashes) {
  EXPECT_THAT(output_of("*.green/cpu:*.crashes/cpu"), HasSubstr("a signal ended the program in crashes/cpu\nRerun"));
  EXPECT_EQ(status, 128 + SIGABRT);
}

TEST_F(RedCase, RecordsTheExceptionThatEndsAPlainTest) {
  output_of("Plain.Throws:*.red_0/cpu");
  EXPECT_THAT(testing::contents_of(xml),
              HasSubstr("&quot;exceptions&quot;:{&quot;Plain.Throws&quot;:&quot;out of luck&quot;}"));
}

}  // namespace
}  // namespace ampguard::harness

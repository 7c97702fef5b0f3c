// A fleet's environments, its quarantine, and a project's own cases.
#include <gmock/gmock.h>

#include "tools/release/fake_tree.h"

namespace ampguard::gate {
namespace {

using ::testing::HasSubstr;

class Fleet : public FakeTree {
 protected:
  static constexpr const char* kEnvironments =
      "[environments.old]\nbackend = 'cuda'\ngpu = 'A10'\nlibtorch = '2.10'\n"
      "[environments.new]\nbackend = 'cuda'\ngpu = 'h100'\n";

  void run_on(const std::string& folder, const std::string& gpu, const std::string& libtorch,
              const std::string& second = "verified") {
    write_runner("results/" + folder, "cuda", [&](Json& one) {
      one["environment"]["gpus"] = {gpu};
      one["environment"]["libtorch"] = libtorch;
      if (one["case"] == "two/second") one["status"] = second;
    });
  }
  void run_both(const std::string& second_on_new) {
    run_on("a", "NVIDIA A10", "2.10.0");
    run_on("b", "NVIDIA H100 80GB HBM3", "2.16.0", second_on_new);
  }
  int judge_fleet(const std::string& text, std::vector<std::string> more = {}) {
    write("fleet.toml", text);
    more.insert(more.end(), {"--fleet", at("fleet.toml"), "--results", at("results")});
    return gate(more);
  }
  static std::string quarantine(const std::string& until,
                                const std::string& more = "case = 'two/second'\ncheck = 'a'") {
    return kEnvironments + ("[[quarantine]]\nreason = 'a <driver> bug'\nuntil = " + until + "\n" + more + "\n");
  }
};

TEST_F(Fleet, NeedsEachOfItsEnvironments) {
  run_both("verified");
  EXPECT_EQ(judge_fleet(kEnvironments), 0);
  EXPECT_EQ(verdict()["required"], (Json{"old", "new"}));
  for (const auto& [gpu, libtorch] : {std::pair("NVIDIA A100", "2.10.0"), std::pair("NVIDIA A10", "2.100.0")}) {
    run_on("a", gpu, libtorch);
    EXPECT_EQ(judge_fleet(kEnvironments), 1);
    EXPECT_THAT(output, HasSubstr("2 cases: missing on old\n"));
  }
}

TEST_F(Fleet, AFailureInOneEnvironmentIsNotFlaky) {
  run_both("regressed");
  EXPECT_EQ(judge_fleet(kEnvironments), 1);
  EXPECT_EQ(status_of("two/second", "old"), "verified");
  EXPECT_EQ(status_of("two/second", "new"), "regressed");
  EXPECT_EQ(judge_results({}, "cuda"), 1);
  EXPECT_THAT(output, HasSubstr("regressed in a: with LibTorch 2.16.0 on NVIDIA H100"));

  run_both("verified");
  write("results/b/ctest.xml",
        R"(<testsuite><testcase name="one/first/cuda"><failure message="SEGFAULT"/></testcase></testsuite>)");
  EXPECT_EQ(judge_fleet(kEnvironments), 1);
  EXPECT_EQ(status_of("one/first", "old"), "verified");
  EXPECT_EQ(status_of("one/first", "new"), "crashed");
}

TEST_F(Fleet, ATestWithNoLibTorchOrNoBackEndBelongsToItsRunner) {
  write("kernels/step_test.cc", "");
  take_digests();
  run_both("verified");
  const auto test_on = [&](const std::string& folder, const std::string& gpu, const std::string& outcome) {
    Json environment = environment_of("cuda");
    environment.update({{"gpus", {gpu}}, {"libtorch", ""}});
    write("results/" + folder + "/kernels/step_test/test.xml",
          test_xml("kernels/step_test", {{"Sums/cuda", "passed"}, {"Parses", outcome}}, environment));
  };
  const std::string by_version =
      "[environments]\nold = {backend = 'cuda', libtorch = '2.10'}\nnew = {backend = 'cuda', libtorch = '2.16'}";
  test_on("a", "NVIDIA A10", "passed");
  for (const auto& [outcome, status] :
       {std::pair("passed", "verified"), std::pair("failed", "regressed"), std::pair("", "missing")}) {
    test_on("b", "NVIDIA H100", outcome);
    for (const std::string& fleet : {std::string(kEnvironments), by_version}) {
      EXPECT_EQ(judge_fleet(fleet), outcome == std::string("passed") ? 0 : 1) << output;
      EXPECT_EQ(verdict()["tests"]["kernels/step_test"]["old"]["status"], "verified");
      EXPECT_EQ(verdict()["tests"]["kernels/step_test"]["new"]["status"], status);
    }
  }
}

TEST_F(Fleet, AQuarantineExcusesOneCheckUntilItsDate) {
  run_both("regressed");
  write("results/b/ctest.xml",
        R"(<testsuite><testcase name="two/second/cuda"><failure message="Failed"/></testcase></testsuite>)");
  EXPECT_EQ(judge_fleet(quarantine("2999-01-01")), 0);
  EXPECT_THAT(output, HasSubstr("of which 1 failing in quarantine"));
  EXPECT_THAT(written("report.html"), HasSubstr("a &lt;driver&gt; bug"));
  EXPECT_THAT(written("summary.md"), HasSubstr("until 2999-01-01"));
  EXPECT_THAT(written("junit.xml"), HasSubstr(R"(<skipped message="regressed, in quarantine)"));
  EXPECT_EQ(verdict()["quarantine"][0]["state"], "excuses a failure");

  EXPECT_EQ(judge_fleet(quarantine(verdict()["date"].get<std::string>().substr(0, 4) + "-12-31")), 0);
  EXPECT_EQ(judge_fleet(quarantine("2020-01-01")), 1);
  EXPECT_THAT(output, HasSubstr("a quarantine expired"));
  EXPECT_THAT(output, HasSubstr("two/second: regressed on new"));
  for (const char* other :
       {"case = 'two/second'\ncheck = 'a'\nenvironment = 'old'", "case = 'one/first'\ncheck = 'a'"}) {
    EXPECT_EQ(judge_fleet(quarantine("2999-01-01", other)), 1) << other;
  }

  std::filesystem::remove(root / "results/b/ctest.xml");
  std::filesystem::remove_all(root / "results/b/cases/two");
  EXPECT_EQ(judge_fleet(quarantine("2999-01-01")), 1);
  run_both("verified");
  for (const char* mistyped : {"case = 'two/second'\ncheck = 'b'", "case = 'two/secnd'\ncheck = 'a'"}) {
    EXPECT_EQ(judge_fleet(quarantine("2999-01-01", mistyped)), 1);
    EXPECT_THAT(output, HasSubstr("a quarantine names no check"));
  }
}

TEST_F(Fleet, ReadsItsFileAsEditorsSaveItAndNamesEachMistake) {
  run_both("verified");
  EXPECT_EQ(judge_fleet("\xEF\xBB\xBF# größe\r\n[environments.any] \r\n\tbackend = \"cuda\"  # any GPU\r\n\r\n"), 0);
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"", "no [environments.<name>]"},
           {"[environments.a]\nbackend = 'cuda'\nlibtorch = 2.10", "line 3: libtorch has to be in quotes"},
           {"[environments.a]\nbackend = 'cuda'\nGPU = 'T4'", "line 3: 'GPU' is none of"},
           {"[environments.a]\nbackend = 'gpu'", "no back end named gpu"},
           {"[environments.a]\nbackend = 'simulated'\ngpu = 'T4'", "only cuda runs on a GPU"},
           {"[environments.a]\n[environments.a]", "line 2"},
           {quarantine("'soon'"), "until has to be a date"},
           {quarantine("2999-01-01", "case = 'two/second'"), "check is missing"},
           {quarantine("2999-01-01", "case = 'a'\ncheck = 'a'\nenvironment = 'c'"), "no environment named c"}}) {
    EXPECT_EQ(judge_fleet(text), 2) << text;
    EXPECT_THAT(output, HasSubstr(message));
  }
  // Never write that file again: it stands for the fleets that users have stored.
  EXPECT_EQ(judge_fleet(read_file("tools/release/testdata/fleet_v1.toml")), 1);
  EXPECT_EQ(status_of("one/first", "gpu"), "verified");
}

TEST_F(Fleet, OurOwnIsMetByCiAndARunnerWithItsOwnWheel) {
  for (const std::string backend : {"cpu", "emulated", "simulated"})
    write_runner("results/" + backend, backend, [](Json& one) { one["environment"]["libtorch"] = "2.14.1"; });
  EXPECT_EQ(judge_fleet(read_file("fleet.toml")), 1);
  run_on("offline", "NVIDIA H100 80GB HBM3", "2.11.0");
  EXPECT_EQ(judge_fleet(read_file("fleet.toml")), 0) << output;
}

// Never write that file again: it stands for the baselines that users have stored.
TEST_F(Fleet, ComparesWithAStoredVerdictOfAFleet) {
  run_both("open");
  EXPECT_EQ(judge_fleet(kEnvironments, {"--allow-open", "--baseline", "tools/release/testdata/verdict_v1_fleet.json"}),
            1);
  EXPECT_EQ(verdict()["changes"]["newly_failing"], Json{"two/second on new"});
  EXPECT_EQ(verdict()["changes"]["removed_checks"], Json{"gone of one/first"});
}

TEST_F(Fleet, AProjectsOwnCasesAreJudgedWithOurs) {
  for (const char* file : {"team/WORKSPACE", "team/cases/ours/private.cc", "team/model/model.h"}) write(file, "");
  const auto own_results = [&](const std::string& status) {
    Json own = record("ours/private", "cpu", status);
    own["own_sources"] = describe_tree({root, root / "team"}).own_sources;
    own["report"]["url"] = "";
    write("results/team/cases/ours/private/test.xml", as_xml({own}));
  };
  const std::vector<std::string> project = {"--project", at("team")};
  write_runner("results/ampguard", "cpu");
  EXPECT_EQ(judge_results(project), 1);
  own_results("regressed");
  EXPECT_EQ(judge_results(project), 1);
  EXPECT_THAT(output, HasSubstr("../tools/bazel test --nocache_test_results //cases:ours/private"));
  own_results("verified");
  write("team/build/CMakeCache.txt", "");
  for (const char* file : {"team/build/generated.cc", "team/venv/pyvenv.cfg", "team/venv/torch.h"}) write(file, "");
  EXPECT_EQ(judge_results(project), 0);
  EXPECT_THAT(output, HasSubstr("PASS: 3 cases"));
  EXPECT_EQ(judge_results(), 2);
  EXPECT_THAT(output, HasSubstr("--project"));

  write("team/model/model.h", "// changed");
  EXPECT_EQ(judge_results(project), 2);
  write("team/cases/one/first.cc", "");
  EXPECT_EQ(judge_results(project), 2);
  EXPECT_THAT(output, HasSubstr("rename yours"));
}

}  // namespace
}  // namespace ampguard::gate

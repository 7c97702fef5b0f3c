#include <gmock/gmock.h>

#include <cstdlib>

#include "tools/release/fake_tree.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using Gate = FakeTree;

TEST_F(Gate, PassesWhatIsVerifiedOrFixedUpstream) {
  results_with(record("two/second", "cpu", "fixed upstream"));
  EXPECT_EQ(judge_results(), 0);
  EXPECT_THAT(output, HasSubstr("PASS: 2 cases judged on cpu. This verdict says nothing about a GPU."));
  EXPECT_EQ(Json::parse(written("verdict.json"))["verdict"], "pass");
  EXPECT_THAT(written("junit.xml"), HasSubstr(R"(failures="0" skipped="0" tests="2")"));
  EXPECT_THAT(written("summary.md"), HasSubstr("| two/second | fixed upstream | not run | not run |"));
  EXPECT_THAT(written("report.html"), HasSubstr(R"(<a href="https://example.org/1")"));
}

TEST_F(Gate, ShowsEachCasesEvidence) {
  Json witnessed = record("two/second", "cpu");
  witnessed["evidence"] = "witnessed on torch 1.4.0 <b>";
  results_with(witnessed);
  EXPECT_EQ(judge_results(), 0);
  EXPECT_THAT(written("summary.md"), HasSubstr("| not run | stock |"));
  EXPECT_THAT(written("summary.md"), HasSubstr("| not run | witnessed on torch 1"));
  EXPECT_THAT(written("report.html"), HasSubstr("witnessed on torch 1.4.0 &lt;b&gt;"));
}

TEST_F(Gate, ExcusesABugOfCudaTensorsOnlyOnBackEndsWithoutThem) {
  results_with(record("two/second", "cpu", "does not apply"));
  EXPECT_EQ(judge_results(), 0);
  EXPECT_EQ(status_of("two/second"), "does not apply");
  for (const std::string backend : {"simulated", "cuda"}) {
    write("results/test.xml", as_xml({record("one/first", backend), record("two/second", backend, "does not apply")}));
    EXPECT_EQ(judge_results({}, backend), 2);
    EXPECT_THAT(output, HasSubstr("every check applies on " + backend));
  }
}

TEST_F(Gate, BlocksOnEachBadStatusAndSaysHowToRerun) {
  for (const std::string status : {"regressed", "not reproduced", "open", "not run"}) {
    results_with(record("two/second", "cpu", status));
    EXPECT_EQ(judge_results(), 1) << status;
    EXPECT_EQ(status_of("two/second"), status);
    EXPECT_THAT(output, HasSubstr("tools/bazel test --nocache_test_results //cases:two/second --test_filter='*"));
    EXPECT_THAT(written("junit.xml"), HasSubstr(R"(failures="1")"));
    EXPECT_EQ(judge_results({"--allow-open"}), status == "open" ? 0 : 1);
  }
}

TEST_F(Gate, SkippedCudaTestsBlockUntilAnotherRunnerHasRunThem) {
  write("results/cpu.xml", as_xml({record("one/first", "cpu"), record("two/second", "cpu"),
                                   record("one/first", "cuda", "not run"), record("two/second", "cuda", "not run")}));
  EXPECT_EQ(gate({"--results", at("results")}), 1);
  EXPECT_THAT(output, HasSubstr("--config=gpu //cases:one/first"));
  write("gpu/test.xml", as_xml({record("one/first", "cuda"), record("two/second", "cuda")}));
  EXPECT_EQ(judge_results({"--results", at("gpu")}, "cuda,cpu"), 0);
}

TEST_F(Gate, NeverTakesASimulatedRunForAGpuRun) {
  write("results/test.xml", as_xml({record("one/first", "simulated"), record("two/second", "simulated")}));
  EXPECT_EQ(judge_results({}, "simulated"), 0);
  EXPECT_THAT(output, HasSubstr("This verdict says nothing about a GPU."));
  EXPECT_EQ(judge_results({}, "simulated,cuda"), 1);
  EXPECT_EQ(status_of("one/first", "cuda"), "missing");

  Json boasting = record("two/second", "simulated");
  boasting["environment"]["gpus"] = {"A made-up GPU"};
  write("results/test.xml", as_xml({record("one/first", "simulated"), boasting}));
  EXPECT_EQ(judge_results({}, "simulated"), 2);
}

TEST_F(Gate, RunsSimulatedAndCudaInTwoBuilds) {
  write_script("fake_bazel", "#!/bin/sh\necho \"$@\" >> arguments\n");
  run_suite({root}, {.columns = columns_for({"cpu", "simulated", "cuda"})}, root / "kept");
  EXPECT_THAT(
      read_file(at("arguments")),
      ::testing::MatchesRegex(".*filter=-./cpu:./emulated:./cuda [^\n]*jsonl //cases/[^\n]*\n"
                              ".*filter=-./emulated:./simulated .* --config=gpu //cases/... //kernels/... .*//lib/.*"));
}

TEST_F(Gate, BlocksOnAMissingCaseCheckOrBackend) {
  write("results/test.xml", as_xml({record("one/first", "cpu")}));
  EXPECT_EQ(judge_results(), 1);
  EXPECT_EQ(status_of("two/second"), "missing");

  Json one_of_two = record("two/second", "cpu");
  one_of_two["checks"] = {"a", "b"};
  results_with(one_of_two);
  EXPECT_EQ(judge_results(), 1);
  EXPECT_THAT(output, HasSubstr("missing in b"));

  passing_results();
  EXPECT_EQ(judge_results({}, "cpu,emulated"), 1);
}

TEST_F(Gate, BlocksOnCrashesAndTimeoutsAsBazelAndCTestReportThem) {
  passing_results();
  for (const auto& [test, status] : std::vector<std::pair<std::string, std::string>>{
           {R"(name="cases/two/second"><error message="exited with error code 139"/>)", "crashed"},
           {R"(name="cases/two/second"><error message="exited with error code 142"/>)", "timed out"},
           {R"(name="cases/two/second_shard_2/2"><error message="exited with error code 134"/>)", "crashed"},
           {R"(name="two/second/cpu" classname="two/second/cpu"><failure message="SEGFAULT"/>)", "crashed"},
           {R"(name="two/second/cpu" classname="two/second/cpu"><failure message="Timeout"/>)", "timed out"},
           {"name=\"x_shard_" + std::string(1'000'000, '1') + R"("><error message="a name out of all measure"/>)",
            "verified"},
           {R"(name="Sums/cuda" classname="Step"><failure message="a kernel test"/>)", "verified"}}) {
    write("results/ending.xml", "<testsuite><testcase " + test + "</testcase></testsuite>");
    EXPECT_EQ(judge_results(), 1) << test;
    EXPECT_EQ(status_of("two/second"), status) << test;
    EXPECT_EQ(status_of("one/first"), "verified");
  }
}

TEST_F(Gate, BelievesAFailedTestOverItsRecord) {
  std::string xml = as_xml({record("one/first", "cpu"), record("two/second", "cpu")});
  write("results/test.xml", xml.insert(xml.rfind("<properties>"), R"(<failure message="a stray assertion"/>)"));
  EXPECT_EQ(judge_results(), 1);
  EXPECT_EQ(status_of("two/second"), "regressed");
}

TEST_F(Gate, RepeatNeedsThatManyRealRunsAndCatchesAFlake) {
  passing_results();
  write("results/copy.xml", read_file(at("results/test.xml")));
  EXPECT_EQ(judge_results({"--repeat", "2"}), 1);
  EXPECT_THAT(output, HasSubstr("ran 1 of the 2 times"));
  write("results/again.xml", as_xml({record("one/first", "cpu"), record("two/second", "cpu")}));
  EXPECT_EQ(judge_results({"--repeat", "2"}), 0);
  write("results/flake.xml", as_xml({record("two/second", "cpu", "regressed")}));
  EXPECT_EQ(judge_results({"--repeat", "2"}), 1);
  EXPECT_EQ(status_of("two/second"), "flaky");
}

TEST_F(Gate, RefusesResultsOfOtherSources) {
  passing_results();
  write("lib/a.cc", "// changed");
  EXPECT_EQ(judge_results(), 2);
  EXPECT_THAT(output, HasSubstr("test.xml: it was built from other sources"));
}

TEST_F(Gate, NamesEachUnreadableFileAndNeverPasses) {
  passing_results();
  const auto changed = [&](const std::string& pointer, const Json& value) {
    Json bad = record("one/first", "cpu");
    bad[Json::json_pointer(pointer)] = value;
    return as_xml({bad});
  };
  const std::string whole = read_file(at("results/test.xml"));
  for (const std::string& content :
       {std::string(), whole.substr(0, whole.size() - 5), std::string("PASSED"), std::string("<html/>"),
        changed("/format", 2), changed("/status", "fine"), changed("/backend", "cuda"),
        changed("/checks", Json::array()), changed("/fixed/steps/0", 7), changed("/case", "no/such"),
        whole + std::string(kMaxFileBytes, ' ')}) {
    write("results/bad.xml", content);
    EXPECT_EQ(judge_results(), 2) << content.substr(0, 200);
    EXPECT_THAT(output, HasSubstr("bad.xml: "));
    EXPECT_EQ(Json::parse(written("verdict.json"))["verdict"], "block");
  }
}

TEST_F(Gate, ReadsTheBundlesArchiveButNotHalfOfIt) {
  passing_results();
  const std::string pack = "tar -C " + shell_word(root.string()) + " -czf " + shell_word(at("all.tar.gz")) + " results";
  ASSERT_EQ(std::system(pack.c_str()), 0);  // NOLINT(bugprone-command-processor)
  EXPECT_EQ(gate({"--require", "cpu", "--results", at("all.tar.gz")}), 0);
  write("half.tar.gz", read_file(at("all.tar.gz")).substr(0, 300));
  EXPECT_EQ(gate({"--require", "cpu", "--results", at("half.tar.gz")}), 2);
}

TEST_F(Gate, ExitsWithTwoOnWrongUsage) {
  passing_results();
  EXPECT_EQ(judge_results({}, "gpu"), 2);
  EXPECT_EQ(judge_results({"--repeat", "0"}), 2);
  EXPECT_EQ(judge_results({"--frobnicate"}), 2);
  EXPECT_EQ(judge_results({"--results", at("nowhere")}), 2);
  EXPECT_EQ(judge_results({"--baseline", at("nowhere.json")}), 2);
  write("newer.json", R"({"format": 2})");
  EXPECT_EQ(judge_results({"--baseline", at("newer.json")}), 2);
  EXPECT_THAT(output, HasSubstr("newer.json cannot be used: it has format 2"));
}

TEST_F(Gate, WithNoGpuBlocksBeforeItBuildsAndReplacesAnEarlierPass) {
  passing_results();
  ASSERT_EQ(judge_results(), 0);
  setenv("CUDA_VISIBLE_DEVICES", "", /*overwrite=*/1);
  write_script("fake_bazel", "#!/bin/sh\ntouch built\n");
  EXPECT_EQ(gate({}), 1);
  EXPECT_THAT(output, HasSubstr("cuda is required, but"));
  EXPECT_FALSE(std::filesystem::exists(root / "built"));
  EXPECT_EQ(status_of("one/first", "cuda"), "not run");
}

TEST_F(Gate, RunsBazelUncachedAndBelievesItsEndings) {
  passing_results();
  const auto bazel_ends_with = [&](const std::string& status, int exit_code) {
    const Json event = {
        {"id", {{"testResult", {{"label", "//cases:two/second"}, {"run", 1}}}}},
        {"testResult", {{"status", status}, {"testActionOutput", {{{"uri", "file://" + at("results/test.xml")}}}}}}};
    write("events", event.dump() + "\n");
    write_script("fake_bazel", "#!/bin/sh\necho \"$@\" > arguments\ncp events out/results/build_events.jsonl\nexit " +
                                   std::to_string(exit_code) + "\n");
    return gate({"--require", "cpu"});
  };
  EXPECT_EQ(bazel_ends_with("PASSED", 0), 0);
  EXPECT_THAT(read_file(at("arguments")), HasSubstr("--nocache_test_results"));
  EXPECT_EQ(bazel_ends_with("PASSED", 1), 1);
  EXPECT_EQ(gate({"--require", "cpu", "--results", at("out/results")}), 1);
  EXPECT_EQ(bazel_ends_with("FAILED", 3), 1);
  EXPECT_EQ(status_of("two/second"), "crashed");
  EXPECT_EQ(gate({"--require", "cpu", "--results", at("out/results")}), 1);
  EXPECT_EQ(status_of("two/second"), "crashed");
  EXPECT_EQ(bazel_ends_with("TIMEOUT", 3), 1);
  EXPECT_EQ(status_of("two/second"), "timed out");
}

TEST_F(Gate, KeepsTheResultsOfEachShard) {
  std::string events;
  for (const auto& [shard, backend] : {std::pair(1, "cpu"), std::pair(2, "emulated")}) {
    const std::string file = std::string(backend) + "/test.xml";
    write(file, as_xml({record("one/first", backend), record("two/second", backend)}));
    const Json event = {
        {"id", {{"testResult", {{"label", "//cases:two/second"}, {"run", 1}, {"shard", shard}}}}},
        {"testResult", {{"status", "PASSED"}, {"testActionOutput", {{{"uri", "file://" + at(file)}}}}}}};
    events += event.dump() + "\n";
  }
  write("events", events);
  write_script("fake_bazel", "#!/bin/sh\ncp events out/results/build_events.jsonl\n");
  EXPECT_EQ(gate({"--require", "cpu,emulated"}), 0);
  std::filesystem::rename(root / "out/results", root / "kept");
  EXPECT_EQ(gate({"--require", "cpu,emulated", "--results", at("kept")}), 0) << output;
}

// Never write that file again: it stands for the baselines that users have stored.
TEST_F(Gate, ComparesWithAFormat1Baseline) {
  write("cases/two/third.cc", "");
  take_digests();
  write("results/test.xml",
        as_xml({record("one/first", "cpu", "regressed"), record("two/second", "cpu"), record("two/third", "cpu")}));
  EXPECT_EQ(judge_results({"--baseline", "tools/release/testdata/verdict_v1.json"}), 1);
  EXPECT_EQ(Json::parse(written("verdict.json"))["changes"], Json::parse(R"({
      "newly_failing": ["one/first on cpu"], "fixed": ["two/second on cpu"], "added": ["two/third"],
      "removed": ["two/gone"], "slower": [], "not_compared": ["fp32 on A made-up CPU"]})"));
}

TEST_F(Gate, ARemovedCaseBlocks) {
  passing_results();
  ASSERT_EQ(judge_results(), 0);
  std::filesystem::remove(root / "cases/two/second.cc");
  take_digests();
  write("results/test.xml", as_xml({record("one/first", "cpu")}));
  EXPECT_EQ(judge_results({"--baseline", at("out/verdict.json")}), 1);
  EXPECT_THAT(output, HasSubstr("a case was removed\n  two/second"));
}

TEST_F(Gate, ARatioThatFellPastTheThresholdBlocks) {
  passing_results();
  const auto measured = [&](double ratio, const std::string& hardware = "this one") {
    write("results/bench.json",
          Json{{"format", 1}, {"sources", sources}, {"hardware", hardware}, {"fp32", {{"vs_chain", ratio}}}}.dump());
    return std::vector<std::string>{"--baseline", at("baseline.json")};
  };
  measured(2);
  ASSERT_EQ(judge_results(), 0);
  write("baseline.json", written("verdict.json"));
  EXPECT_EQ(judge_results(measured(1.85)), 0);
  EXPECT_EQ(judge_results(measured(1, "another")), 0);
  EXPECT_EQ(judge_results(measured(1.75)), 1);
  EXPECT_THAT(output, HasSubstr("vs_chain fell from 2 to 1.75"));
  EXPECT_EQ(judge_results({"--baseline", at("baseline.json"), "--max-slowdown", "0.2"}), 0);
}

TEST_F(Gate, TextStaysText) {
  const std::string text = "\"><script>x</script> | [a](b) ]]> {{ commit }} \x1b[2J\n# '; touch x";
  Json second = record("two/second", "cpu", "regressed");
  second["report"] = {{"url", "javascript:alert(1)"}, {"symptom", text}, {"cause", text}};
  second["reason"] = second["check"] = second["checks"][0] = second["environment"]["libtorch"] = text;
  Json first = record("one/first", "cpu");
  first["environment"] = second["environment"];
  write("results/test.xml", as_xml({first, second}));
  EXPECT_EQ(judge_results(), 1);

  EXPECT_THAT(written("report.html"), Not(HasSubstr("<script")));
  EXPECT_THAT(written("report.html"), Not(HasSubstr("href=\"javascript")));
  EXPECT_THAT(written("report.html"), HasSubstr("&lt;script&gt;"));
  EXPECT_THAT(written("report.html"), HasSubstr("{{ commit }}"));
  EXPECT_THAT(written("summary.md"), HasSubstr(R"(\<script\>x\</script\> \| \[a\]\(b\))"));
  EXPECT_THAT(written("summary.md"), Not(HasSubstr("\n# '")));
  EXPECT_THAT(output, Not(HasSubstr("\x1b")));
  EXPECT_THAT(output, HasSubstr(R"('\''; touch x/cpu')"));
  pugi::xml_document junit;
  ASSERT_TRUE(junit.load_string(written("junit.xml").c_str()));
  EXPECT_THAT(junit.select_node("//failure").node().attribute("message").value(),
              HasSubstr("<script>x</script> | [a](b) ]]>"));
}

TEST_F(Gate, JudgesAThousandCases) {
  std::vector<std::string> names = {"one/first", "two/second"};
  while (names.size() < 1000)
    write("cases/" + names.emplace_back("many/case" + std::to_string(names.size())) + ".cc", "");
  take_digests();
  for (const std::string& name : names) {
    write("results/" + name + ".xml", as_xml({record(name, "cpu"), record(name, "emulated"), record(name, "cuda")}));
  }
  EXPECT_EQ(judge_results({}, "cpu,emulated,cuda"), 0);
  EXPECT_THAT(output, HasSubstr("PASS: 1000 cases"));
}

}  // namespace
}  // namespace ampguard::gate

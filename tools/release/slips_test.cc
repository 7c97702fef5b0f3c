// Honest mistakes, none of which may end in a pass.
#include <archive.h>
#include <archive_entry.h>
#include <gmock/gmock.h>

#include <clocale>
#include <random>

#include "tools/release/fake_tree.h"

namespace ampguard::gate {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::Not;

class Slips : public FakeTree {
 protected:
  void add_test_programs() {
    for (const char* file : {"kernels/step_test.cc", "lib/amp/scaler_test.cc"}) write(file, "");
    take_digests();
  }
  void write_tests(const std::string& program, const std::map<std::string, std::string>& outcomes) {
    write("results/" + program + "/test.xml", test_xml(program, outcomes, environment_of("cpu")));
  }
  void keep_as_baseline() { write("baseline.json", written("verdict.json")); }
  int against_baseline(std::vector<std::string> more = {}) {
    more.insert(more.end(), {"--baseline", at("baseline.json")});
    return judge_results(more);
  }
  void write_zip(const std::string& path, const std::map<std::string, std::string>& files) const {
    archive* const writer = archive_write_new();
    archive_write_set_format_zip(writer);
    archive_write_open_filename(writer, at(path).c_str());
    for (const auto& [name, content] : files) {
      archive_entry* const entry = archive_entry_new();
      archive_entry_set_pathname(entry, name.c_str());
      archive_entry_set_mode(entry, AE_IFREG | 0644);
      archive_write_header(writer, entry);
      archive_write_data(writer, content.data(), content.size());
      archive_entry_free(entry);
    }
    archive_write_free(writer);
  }
};

TEST_F(Slips, TheTestsAreJudgedOrTheVerdictSaysThatTheyWereNot) {
  add_test_programs();
  passing_results();
  EXPECT_EQ(judge_results(), 0);
  EXPECT_THAT(output, HasSubstr("On cpu it covers the cases alone"));
  EXPECT_EQ(verdict()["cases_alone"], Json{"cpu"});

  write_tests("kernels/step_test", {{"Sums/cpu", "passed"}, {"Sums/cuda", "not run"}});
  EXPECT_EQ(judge_results(), 1);
  EXPECT_THAT(output, HasSubstr("lib/amp/scaler_test on cpu: missing"));
  for (const char* outcome : {"failed", "", "not run"}) {
    for (const auto& [first, second] : {std::pair(outcome, "passed"), std::pair("passed", outcome)}) {
      write_tests("lib/amp/scaler_test", {{"Grows/cpu", first}, {"Parses", second}});
      EXPECT_EQ(judge_results(), 1) << first << ", " << second;
      EXPECT_THAT(output, HasSubstr("//lib/amp:scaler_test --test_filter="));
    }
  }
  write_tests("lib/amp/scaler_test", {{"Grows/cpu", "passed"}, {"Grows/emulated", "failed"}});
  EXPECT_EQ(judge_results(), 1);
  write_tests("lib/amp/scaler_test", {{"Grows/cpu", "passed"}, {"Grows/emulated", ""}, {"Parses", "passed"}});
  EXPECT_EQ(judge_results(), 0);
  EXPECT_THAT(output, HasSubstr("2 cases and 2 test programs judged"));
  EXPECT_THAT(output, Not(HasSubstr("alone")));

  write("lib/amp/scaler_test.cc", "// changed");
  EXPECT_EQ(judge_results(), 2);
}

TEST_F(Slips, ItsOwnRunNeedsTheTests) {
  add_test_programs();
  passing_results();
  write_script("fake_bazel", "#!/bin/sh\ncp results/test.xml out/results\n");
  EXPECT_EQ(gate({"--require", "cpu"}), 1);
  EXPECT_THAT(output, HasSubstr("//kernels:step_test"));
}

TEST_F(Slips, ARunThatWasKilledBlocksWhenItIsJudgedLater) {
  passing_results();
  write_script("fake_bazel", "#!/bin/sh\ncp results/test.xml out/results\ncp -r out/results as_it_was_killed\n");
  EXPECT_EQ(gate({"--require", "cpu"}), 0);
  EXPECT_EQ(gate({"--require", "cpu", "--results", at("as_it_was_killed")}), 1);
}

TEST_F(Slips, NoUsageErrorLeavesAnEarlierPassOrLosesIt) {
  passing_results();
  for (const std::vector<std::string>& slip : std::vector<std::vector<std::string>>{{"--baseline", ""},
                                                                                    {"--baseline="},
                                                                                    {"--results", ""},
                                                                                    {"--history", ""},
                                                                                    {"--project", ""},
                                                                                    {"--baseline", at("mistyped.json")},
                                                                                    {"--frobnicate"},
                                                                                    {"--repeat", "x"},
                                                                                    {"--fleet", "fleet.toml"}}) {
    ASSERT_EQ(judge_results(), 0);
    EXPECT_EQ(judge_results(slip), 2) << slip.front();
    EXPECT_THAT(std::vector<fs::path>(fs::directory_iterator(root / "out"), {}),
                ::testing::ElementsAre(root / "out/verdict.previous"));
    EXPECT_EQ(judge_results({"--baseline", at("out/verdict.json")}), 0);
    EXPECT_TRUE(verdict().contains("changes"));
  }
  EXPECT_EQ(gate({"--help"}), 0);
  EXPECT_EQ(verdict()["verdict"], "pass");
}

TEST_F(Slips, ABlockedVerdictIsNoBetterABaselineThanItsOwn) {
  passing_results();
  ASSERT_EQ(judge_results(), 0);
  fs::remove(root / "cases/two/second.cc");
  take_digests();
  write("results/test.xml", as_xml({record("one/first", "cpu")}));
  for (int repeat = 0; repeat < 40; ++repeat)
    ASSERT_EQ(judge_results({"--baseline", at("out/verdict.json")}), 1) << output;

  Json of_an_older_release = verdict();
  of_an_older_release.erase("baseline");
  write("baseline.json", of_an_older_release.dump());
  EXPECT_EQ(against_baseline(), 1);
}

TEST_F(Slips, ARunnerThatStoppedIsNotHiddenByOneThatFinished) {
  for (const char* runner : {"results/a", "results/b"}) write_runner(runner, "cpu");
  EXPECT_EQ(judge_results(), 0);
  fs::remove_all(root / "results/b/cases/two");
  EXPECT_EQ(judge_results(), 1);
  EXPECT_THAT(output, HasSubstr("results/b did not finish"));

  // Half of one folder, written over by a run with another LibTorch.
  fs::remove_all(root / "results/b");
  write_runner("results/a", "cpu", [](Json& one) {
    if (one["case"] == "one/first") one["environment"]["libtorch"] = "2.16.0";
  });
  EXPECT_EQ(judge_results(), 1);
}

TEST_F(Slips, ARunnerIsReadHoweverItWasPacked) {
  write_runner("results/a", "cpu");
  for (const char* status : {"verified", "regressed"}) {
    write_runner("größe", "cpu", [&](Json& one) { one["status"] = status; });
    write("größe/cases/one/first/._cpu.xml", "what macOS adds");
    shell("tar --format=pax -czf inner.tar.gz größe");
    for (const std::function<void()>& pack : std::vector<std::function<void()>>{
             [&] { shell("ln -s ../../größe results/b/link && ln -s .. results/b/up"); },
             [&] { shell("tar -cf results/b/all.tar größe && echo | gzip > results/b/build.log.gz"); },
             [&] { shell("ln -sf x größe/latest.log && tar -czf results/b/all.tar.gz.1 größe; rm größe/latest.log"); },
             [&] { shell("LC_ALL=C.UTF-8 tar --format=pax -czf results/b/all.TGZ größe"); },
             [&] { write_zip("results/b/artifact.zip", {{"ampguard-results.tar.gz", read_file(at("inner.tar.gz"))}}); },
             [&] {
               write_zip("results/b/all.zip",
                         {{"one/first/test.xml", read_file(at("größe/cases/one/first/cpu.xml"))},
                          {"two/second/test.xml", read_file(at("größe/cases/two/second/cpu.xml"))}});
             }}) {
      shell("rm -rf results/b && mkdir results/b");
      pack();
      std::setlocale(LC_ALL, "C");
      EXPECT_EQ(judge_results({"--repeat", "2"}), status == std::string("verified") ? 0 : 1) << output;
      EXPECT_EQ(status_of("one/first"), status == std::string("verified") ? "verified" : "flaky");
    }
  }
  for (const char* lost :
       {"ln -s nowhere results/b/link", "ln -sf größe link && tar -cf results/b/link.tar link results/a",
        "echo > results/b/half.zip"}) {
    shell(std::string("rm -rf results/b && mkdir results/b && ") + lost);
    EXPECT_EQ(judge_results(), 2) << lost;
  }
}

TEST_F(Slips, PinsAndBuildFilesArePartOfTheSources) {
  for (const char* file :
       {"tools/env/libtorch-cpu.yml", "lib/BUILD", "BUILD", "WORKSPACE", "tools/build/rules.bzl", ".bazelrc",
        "user.bazelrc", "tools/bazel", "tools/env/compiler", "CMakeLists.txt", "cmake/tests.cmake"}) {
    passing_results();
    write(file, "changed");
    EXPECT_EQ(judge_results(), 2) << file;
    take_digests();
  }
}

TEST_F(Slips, ARemovedCheckBlocks) {
  Json first = record("two/second", "cpu");
  first["checks"] = {"a", "b"};
  Json second = first;
  second["check"] = "b";
  write("results/test.xml", as_xml({record("one/first", "cpu"), first, second}));
  ASSERT_EQ(judge_results(), 0);
  keep_as_baseline();
  passing_results();
  EXPECT_EQ(against_baseline(), 1);
  EXPECT_THAT(output, HasSubstr("a check was removed\n  b of two/second"));
}

TEST_F(Slips, ACaseThatNoBuildWouldFindBlocks) {
  for (const char* file : {"one/third.cpp", "one/third.CC", "one/deeper/third.cc", "third.cc", "upstream/third.cc"}) {
    write(std::string("cases/") + file, "#include \"harness/case.h\"\nAMPGUARD_CASE(failure) {}");
    take_digests();
    passing_results();
    EXPECT_EQ(judge_results(), 1) << file;
    EXPECT_THAT(output, HasSubstr(std::string("cases/") + file + ": only"));
    fs::remove(root / "cases" / file);
  }
}

TEST_F(Slips, AllowOpenCoversOnlyWhatWasNotFixedBefore) {
  const auto with = [&](const std::string& a, const std::string& b) {
    Json first = record("two/second", "cpu", a);
    Json second = record("two/second", "cpu", b);
    first["checks"] = second["checks"] = {"a", "b"};
    second["check"] = "b";
    write("results/test.xml", as_xml({record("one/first", "cpu"), first, second}));
  };
  for (const char* before : {"verified", "open"}) {
    with(before, "verified");
    ASSERT_EQ(judge_results({"--allow-open"}), 0);
    keep_as_baseline();
    with("open", "verified");
    EXPECT_EQ(against_baseline({"--allow-open"}), before == std::string("open") ? 0 : 1);
    with("open", "open");
    EXPECT_EQ(against_baseline({"--allow-open"}), 1);
  }
}

TEST_F(Slips, AllowOpenRemembersWhatPassedOnAnotherBackEnd) {
  write_runner("results", "emulated");
  ASSERT_EQ(judge_results({}, "emulated"), 0);
  keep_as_baseline();
  results_with(record("two/second", "cpu", "open"));
  EXPECT_EQ(against_baseline({"--allow-open"}), 1);
}

TEST_F(Slips, PartsOfOneRunnerCanBeNamedFromInsideIt) {
  add_test_programs();
  write_runner("results", "cpu");
  for (const char* program : {"kernels/step_test", "lib/amp/scaler_test"})
    write_tests(program, {{"One/cpu", "passed"}});
  const fs::path before = fs::current_path();
  fs::current_path(root / "results");
  EXPECT_EQ(gate({"--require", "cpu", "--results", "cases", "kernels", "lib"}), 0) << output;
  fs::current_path(before);
}

TEST_F(Slips, TheBenchmarksVerdictDoesNotDependOnTheOrder) {
  passing_results();
  const auto measured = [&](const std::string& file, double ratio) {
    write(file,
          Json{{"format", 1}, {"sources", sources}, {"hardware", "this one"}, {"fp32", {{"vs_chain", ratio}}}}.dump());
  };
  measured("results/bench1.json", 2);
  ASSERT_EQ(judge_results(), 0);
  keep_as_baseline();
  for (const double first : {1, 2}) {
    measured("results/bench1.json", first);
    measured("results/bench2.json", 3 - first);
    EXPECT_EQ(against_baseline(), 1);
  }
}

TEST_F(Slips, NoPartOfPassingResultsCanBeLostOrSpoiled) {
  add_test_programs();
  write("fleet.toml", "environments.cpu.backend = 'cpu'\nenvironments.gpu.backend = 'cuda'");
  for (const std::string backend : {"cpu", "cuda"}) {
    for (const char* run : {"1", "2"}) write_runner("results/" + backend + run, backend);
    for (const std::string program : {"kernels/step_test", "lib/amp/scaler_test"}) {
      std::map<std::string, std::string> outcomes = {
          {"One/cpu", ""}, {"Two/cpu", ""}, {"One/cuda", ""}, {"Two/cuda", ""}};
      outcomes["One/" + backend] = outcomes["Two/" + backend] = "passed";
      outcomes["WithNoBackEnd"] = "passed";
      // A test needs only one run, which two runners may have from one cache.
      const std::string xml = test_xml(program, outcomes, environment_of(backend));
      for (const char* run : {"1", "2"}) write(fs::path("results") / (backend + run) / program / "test.xml", xml);
    }
  }
  std::map<std::string, std::string> passing;
  for (const auto& file : fs::recursive_directory_iterator(root / "results")) {
    if (!file.is_directory()) passing[file.path().lexically_relative(root)] = read_file(file);
  }
  const auto judged = [&] { return gate({"--fleet", at("fleet.toml"), "--repeat", "2", "--results", at("results")}); };
  ASSERT_EQ(judged(), 0) << output;

  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto any_file = [&] { return *std::next(passing.begin(), static_cast<int>(random() % passing.size())); };
    auto [path, text] = any_file();
    const size_t test = random() % 2 == 0 ? text.find("<testcase") : text.rfind("<testcase");
    constexpr std::string_view kEnd = "</testcase>";
    const size_t test_end = text.find(kEnd, test) + kEnd.size();
    const size_t place = random() % (text.size() - 2);
    const unsigned slip = random() % 12;
    if (slip == 0) fs::remove(root / path);
    if (slip == 1) fs::remove_all(root / path.substr(0, path.find('/', 8)));
    if (slip == 2) text.erase(test, test_end - test);
    if (slip == 3) text.resize(place);
    if (slip == 4) text[place] = '\0';
    if (slip == 5) text[std::min(text.find(sources), text.find(test_sources))] = 'x';
    if (slip == 6) text.insert(test, text.substr(test, test_end - test));
    if (slip == 7) text += text;
    while (slip == 8 && text == passing.at(path)) text = any_file().second;
    if (slip == 9) text.insert(test_end - kEnd.size(), "<failure/>");
    if (slip == 10) text.insert(test, R"(<testcase name="lost"><error/></testcase>)");
    if (slip > 1) write(path, text);
    if (slip == 11) fs::remove_all(root / path.substr(0, path.find('/', path.find('/', 8) + 1)));

    ASSERT_NE(judged(), 0) << "seed " << seed << ", slip " << slip << " in " << path << ":\n" << text;
    ASSERT_EQ(verdict()["verdict"], "block");
    for (const auto& [each, content] : passing) write(each, content);
  }
  EXPECT_EQ(judged(), 0);
}

}  // namespace
}  // namespace ampguard::gate

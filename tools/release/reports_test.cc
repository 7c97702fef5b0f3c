// What the reports lead with. page_test.py looks at the page in a browser.
#include <gmock/gmock.h>

#include <regex>

#include "tools/release/fake_tree.h"

namespace ampguard::gate {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

class Reports : public FakeTree {
 protected:
  void add_cases(int count) {
    for (int index = 0; index < count; ++index) write("cases/many/case" + std::to_string(index) + ".cc", "");
    take_digests();
  }
  int count_in_page(const std::string& text) const {
    const std::string page = written("report.html");
    const std::regex pattern(text);
    return static_cast<int>(std::distance(std::sregex_iterator(page.begin(), page.end(), pattern), {}));
  }
};

TEST_F(Reports, ABrokenBuildIsOneCause) {
  add_cases(50);
  write_script("fake_bazel",
               "#!/bin/sh\necho 'ERROR: Compiling failed'\necho 'lib/a.cc:3:1: error: no such name' >&2\nexit 1\n");
  EXPECT_EQ(gate({"--require", "cpu,emulated,simulated"}), 1);
  EXPECT_THAT(output, HasSubstr("BLOCK: 1 cause;"));
  EXPECT_THAT(output, HasSubstr("lib/a.cc:3:1: error: no such name"));
  EXPECT_THAT(output, HasSubstr("52 cases: left with no result on cpu, emulated, simulated"));
  EXPECT_THAT(written("report.html"), HasSubstr(R"(href="./results/build.log")"));
}

TEST_F(Reports, FailuresAreGroupedByTheirExceptionOrByWhereTheyShow) {
  add_cases(6);
  std::vector<Json> records = {record("one/first", "cpu"), record("two/second", "cpu")};
  for (int index = 0; index < 6; ++index) {
    const std::string number = std::to_string(index);
    records.emplace_back(record("many/case" + number, "cpu", "regressed"))["reason"] =
        index < 4 ? "the fixed arm fails:\n  after step 1, it threw: a size of " + number + " is refused"
                  : "weight " + number + " is wrong";
  }
  write("results/test.xml", as_xml(records));
  EXPECT_EQ(judge_results(), 1);
  EXPECT_EQ(verdict()["causes"], Json::parse(R"([
      {"title": "4 cases: regressed on cpu", "detail": "a size of 0 is refused", "count": 4},
      {"title": "2 cases: regressed on cpu", "detail": "", "count": 2}])"));
}

TEST_F(Reports, APlotNeedsTwoPointsAndShowsWhereCurvesPart) {
  Json second = record("two/second", "cpu");
  second["reported"]["steps"] = second["fixed"]["steps"] = Json::parse("[[1, 8, true]]");
  results_with(second);
  ASSERT_EQ(judge_results(), 0);
  EXPECT_EQ(count_in_page("<svg"), 1);  // the first case's scale; it has only one finite loss

  second["reported"]["steps"] = second["fixed"]["steps"] =
      Json::parse("[[3, 8, true, 1], [2, 8, true, 1], [1, 8, true, 1]]");
  second.update({{"evidence", "golden run"}, {"status", "regressed"}, {"parts_at", 2}});
  results_with(second);
  ASSERT_EQ(judge_results(), 1);
  EXPECT_EQ(count_in_page(R"(class="parting" d="M184 )"), 3);
  EXPECT_THAT(written("report.html"), HasSubstr("they part at step 2"));
}

TEST_F(Reports, ShowEachCasesHistoryFromOldestToNewest) {
  results_with(record("two/second", "cpu", "regressed"));
  ASSERT_EQ(judge_results(), 1);
  EXPECT_THAT(written("report.html"), Not(HasSubstr("History.")));
  passing_results();
  ASSERT_EQ(judge_results({"--history", at("out/verdict.json"), "tools/release/testdata/verdict_v1.json"}), 0);
  EXPECT_EQ(count_in_page("unknown: open; 2[^;]*: regressed<"), 1);
}

// The names that junit-10.xsd, the schema of Jenkins' xUnit plug-in, allows and demands. GitLab reads the same.
TEST_F(Reports, JUnitHasOnlyWhatItsSchemaAllows) {
  results_with(record("two/second", "cpu", "open"));
  write("results/bad.xml", "");
  ASSERT_EQ(judge_results({"--allow-open"}), 2);
  using Names = std::set<std::string>;
  const std::map<std::string, std::pair<Names, Names>> demanded_and_allowed = {
      {"/testsuites", {{}, {"name", "time", "tests", "failures", "errors"}}},
      {"/testsuites/testsuite", {{"name", "tests", "failures", "errors"}, {"skipped", "time", "timestamp"}}},
      {"/testsuites/testsuite/testcase", {{"name"}, {"classname", "time"}}},
      {"/testsuites/testsuite/testcase/failure", {{}, {"message", "type"}}},
      {"/testsuites/testsuite/testcase/skipped", {{}, {"message", "type"}}}};
  pugi::xml_document junit;
  ASSERT_TRUE(junit.load_string(written("junit.xml").c_str()));
  Names seen;
  for (const pugi::xpath_node& found : junit.select_nodes("//*")) {
    auto [demanded, allowed] = demanded_and_allowed.at(*seen.insert(found.node().path()).first);
    for (const pugi::xml_attribute attribute : found.node().attributes()) {
      EXPECT_TRUE(demanded.erase(attribute.name()) > 0 || allowed.contains(attribute.name())) << attribute.name();
    }
    EXPECT_THAT(demanded, ::testing::IsEmpty());
  }
  EXPECT_EQ(seen.size(), demanded_and_allowed.size());

  passing_results();
  write("results/bad.xml", written("junit.xml"));
  EXPECT_EQ(judge_results(), 0);
}

}  // namespace
}  // namespace ampguard::gate

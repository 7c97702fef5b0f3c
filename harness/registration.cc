#include "harness/registration.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <regex>
#include <set>
#include <utility>

#include "harness/record.h"
#include "kernels/testing/records.h"

namespace ampguard::harness {
namespace {

class FunctionTest final : public ::testing::Test {
 public:
  explicit FunctionTest(std::function<void()> body) : body_(std::move(body)) {}
  void TestBody() override { body_(); }

 private:
  std::function<void()> body_;
};

}  // namespace

std::string flaw_in(const Case& failure) {
  const Report& report = failure.report;
  const auto has_no_bug = [](const Check& check) { return check.golden || check.audited; };
  if ((report.symptom.empty() || report.cause.empty()) && !std::ranges::all_of(failure.checks, has_no_bug)) {
    return "its report needs a symptom and a cause";
  }
  if (!report.url.empty() && !std::regex_search(report.url, std::regex("^https?://[^/]"))) {
    return "its report's url, '" + report.url +
           "', is not an http or https address. A ticket's number goes in .ticket.";
  }
  if (failure.checks.empty()) return "it has no checks";
  std::set<std::string> names;
  for (const Check& check : failure.checks) {
    const std::string lead = "check '" + check.name + "' ";
    if (check.name.empty() ||
        check.name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos) {
      return lead + "needs a name of small letters, digits and underscores";
    }
    if (!names.insert(check.name).second) return lead + "stands twice";
    if (check.recorded || check.audited) continue;
    if (check.golden) {
      if (!check.fixed) return lead + "needs a run";
      if (check.ranks != 0) return lead + "asks for ranks, and a golden run is one process";
      continue;
    }
    if (!check.expect || !check.reported || !check.fixed) return lead + "needs an expectation and both arms";
    for (const Way& way : check.also) {
      if (way.name.empty() || !way.arm) return lead + "needs a name and an arm for each of its other ways";
    }
    const Symptom& symptom = check.symptom;
    if (symptom.error.empty() && symptom.violates.empty() && !symptom.hangs) return lead + "needs a symptom";
    if (check.ranks < (symptom.hangs ? 2 : 0)) return lead + "needs more ranks";
    if (check.witness && !check.no_witness.empty()) return lead + "has a witness, and says why it has none";
    if (symptom.hangs && !symptom.error.empty()) return lead + "cannot both hang and throw";
  }
  return "";
}

void conclude_test(const Report& report, const Judgement& judgement, testing::BackendName backend) {
  if (judgement.status == Status::kNotRun) {
    testing::report_not_run(backend, judgement.reason);
  } else if (judgement.status == Status::kDoesNotApply) {
    GTEST_SKIP() << to_string(judgement.status) << ": " << judgement.reason;
  } else if (judgement.status == Status::kRegressed || judgement.status == Status::kNotReproduced) {
    ADD_FAILURE_AT(judgement.where.file_name(), static_cast<int>(judgement.where.line()))
        << to_string(judgement.status) << ": " << judgement.reason
        << (report.url.empty() ? "" : "\nreport: " + report.url)
        << (report.ticket.empty() ? "" : "\nticket: " + report.ticket);
  } else {
    SUCCEED() << to_string(judgement.status) << (judgement.reason.empty() ? "" : ": ") << judgement.reason;
  }
}

void start_googletest(int& argc, char** argv) {
  // The first selected test goes to the first shard, so a later shard may be empty although the filter has matched.
  if (const char* shard = std::getenv("GTEST_SHARD_INDEX"); shard != nullptr && std::string_view(shard) != "0") {
    char** end = std::remove(argv, argv + argc, std::string_view("--gtest_fail_if_no_test_selected"));
    *end = nullptr;
    argc = static_cast<int>(end - argv);
  }
  testing::init_googletest(argc, argv);
}

void register_test(const char* file, int line, const std::string& name, testing::BackendName backend,
                   const std::function<void()>& body) {
  ::testing::RegisterTest(name_of_case(file).c_str(), (name + "/" + to_string(backend)).c_str(), nullptr, nullptr, file,
                          line, [body]() -> ::testing::Test* { return new FunctionTest(body); });
}

void register_case(const char* file, const Case& failure) {
  const std::string name = name_of_case(file);
  for (const Check& check : failure.checks) {
    for (const testing::BackendName backend : testing::kAllBackends) {
      const auto body = [name, &failure, &check, backend] {
        const Judgement judgement = judge(check, backend);
        ::testing::Test::RecordProperty("ampguard", make_record(name, failure, check, backend, judgement));
        conclude_test(failure.report, judgement, backend);
      };
      register_test(file, static_cast<int>(check.where.line()), check.name, backend, body);
    }
  }
}

}  // namespace ampguard::harness

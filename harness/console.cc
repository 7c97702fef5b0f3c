#include "harness/console.h"

#include <c10/util/Exception.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <regex>
#include <set>
#include <sstream>
#include <vector>

#include "ampguard/testing/on_ranks.h"
#include "kernels/testing/records.h"
#include "tools/build/source_digest.h"

namespace ampguard::harness {
namespace {

// The red checks of a case share this many lines, and each one that is shown gets at least the smaller number.
constexpr size_t kLinesForRedChecks = 6;
constexpr size_t kLinesOfOneCheck = 3;

// A crash or a timeout ends the program before its summary, so a signal handler prints this note instead.
std::string note_on_a_signal;
std::array<struct sigaction, NSIG> earlier_actions = {};

void print_note_and_pass_on(int signal, siginfo_t* info, void* /*context*/) {
  std::ignore = write(STDOUT_FILENO, note_on_a_signal.data(), note_on_a_signal.size());
  sigaction(signal, &earlier_actions[signal], nullptr);
  // A bad instruction raises its signal again by itself, with the address that a sanitizer wants to see.
  if (info->si_code <= 0) raise(signal);
}

void print_note_on_fatal_signals() {
  struct sigaction action = {};
  action.sa_sigaction = print_note_and_pass_on;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTERM}) {
    sigaction(signal, &action, &earlier_actions[signal]);
  }
}

// GoogleTest begins the message of ADD_FAILURE() and SUCCEED() with a line that says nothing.
std::string text_of(const ::testing::TestPartResult& part) {
  return std::regex_replace(part.message(), std::regex("^(Failed|Succeeded)\n|\n+$"), "");
}

// An Ending is how a check ended on one or more back ends. For a red check, the text is that of the first back end.
struct Ending {
  std::string check;
  std::vector<std::string> backends;
  std::string text;
  std::string place = {};  // Only a red check has a place, which is its file and line.

  std::string title() const { return check + " on " + c10::Join(", ", backends); }
  std::string first_test() const { return check + "/" + backends.front(); }
};

void print_red_check(const Ending& red, size_t most_lines) {
  std::istringstream text(red.text);
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  const size_t left_out = lines.size() - std::min(lines.size(), most_lines);
  lines.resize(lines.size() - left_out);
  std::cout << red.place << ": " << red.title() << ": " << c10::Join("\n", lines)
            << (left_out > 0 ? c10::str(" [", left_out, " more ", left_out == 1 ? "line]" : "lines]") : "") << '\n';
}

// The Console also holds back LibTorch's warnings, since one from anomaly mode is a backtrace of some fifty lines.
class Console final : public ::testing::EmptyTestEventListener, private c10::WarningHandler {
 public:
  explicit Console(std::string case_name) : case_name_(std::move(case_name)) {}

  void OnTestIterationStart(const ::testing::UnitTest& all, int /*iteration*/) override {
    in_full_ = all.test_to_run_count() == 1;
    red_.clear();
    green_.clear();
    skipped_.clear();
  }

  void OnTestStart(const ::testing::TestInfo& test) override {
    note_on_a_signal = c10::str(test.file(), ":", test.line(), ": a signal ended the program in ", test.name(), "\n",
                                rerun_line(case_name_, test.name()));
    warnings_.clear();
    if (!in_full_) holding_warnings_.emplace(static_cast<c10::WarningHandler*>(this));
  }

  void OnTestEnd(const ::testing::TestInfo& test) override {
    holding_warnings_.reset();
    note_on_a_signal.clear();
    const ::testing::TestResult& result = *test.result();
    if (!warnings_.empty()) ::testing::Test::RecordProperty("warnings", warnings_);
    const std::string name = test.name();
    const size_t slash = name.rfind('/');
    Ending ending{.check = name.substr(0, slash), .backends = {name.substr(slash + 1)}, .text = ""};
    for (int index = 0; index < result.total_part_count(); ++index) {
      const ::testing::TestPartResult& part = result.GetTestPartResult(index);
      if (part.failed() != result.Failed()) continue;
      ending.text += (ending.text.empty() ? "" : "\n") + text_of(part);
      if (!part.failed() || !ending.place.empty()) continue;
      ending.place = part.file_name() != nullptr ? c10::str(part.file_name(), ":", part.line_number())
                                                 : c10::str(test.file(), ":", test.line());
    }
    if (result.Skipped()) {
      skipped_.insert(ending.text);
      return;
    }
    std::vector<Ending>& endings = result.Failed() ? red_ : green_;
    if (!endings.empty() && endings.back().check == ending.check &&
        (result.Failed() || endings.back().text == ending.text)) {
      endings.back().backends.push_back(ending.backends.front());
    } else {
      endings.push_back(ending);
    }
  }

  void OnTestIterationEnd(const ::testing::UnitTest& all, int /*iteration*/) override {
    if (red_.empty()) {
      for (const Ending& green : green_) std::cout << green.title() << ": " << green.text << '\n';
      const int passed = all.successful_test_count();
      std::cout << "[  PASSED  ] " << passed << (passed == 1 ? " test.\n" : " tests.\n");
      for (const std::string& reason : skipped_) std::cout << reason << '\n';
    } else {
      print_red_checks();
    }
    std::cout.flush();
  }

 private:
  void process(const c10::Warning& warning) override { warnings_ += warning.msg() + "\n"; }

  void print_red_checks() const {
    const size_t shown = std::min(red_.size(), kLinesForRedChecks / kLinesOfOneCheck);
    if (in_full_) std::cout << "[  FAILED  ] " << case_name_ << '.' << red_.front().first_test() << '\n';
    std::vector<std::string> others;
    for (size_t index = 0; index < red_.size(); ++index) {
      if (index < shown) {
        print_red_check(red_[index], in_full_ ? SIZE_MAX : kLinesForRedChecks / shown);
      } else {
        others.push_back(red_[index].check);
      }
    }
    if (!others.empty()) std::cout << "Also red: " << c10::Join(", ", others) << '\n';
    std::cout << rerun_line(case_name_, red_.front().first_test());
  }

  std::string case_name_;
  bool in_full_ = false;
  std::vector<Ending> red_;
  std::vector<Ending> green_;
  std::set<std::string> skipped_;
  std::string warnings_;
  std::optional<c10::WarningUtils::WarningHandlerGuard> holding_warnings_;
};

}  // namespace

std::string rerun_line(const std::string& case_name, const std::string& test) {
  const std::string filter = testing::quoted_for_shell("*." + test);
  const char* target = std::getenv("TEST_TARGET");
  const std::string lead = "Rerun it, with every detail: ";
  if (target == nullptr || !std::string_view(target).ends_with(":" + case_name)) {
    return c10::str(lead, testing::quoted_for_shell(program_invocation_name), " --gtest_filter=", filter, "\n");
  }
  // Only a project's own cases have a digest of their own, and that project has no tools/bazel at its root.
  return c10::str(lead, testing::as_it_was_built(own_digest != nullptr ? "bazel test" : "tools/bazel test"), " ",
                  target, test.ends_with("/cuda") ? " --config=gpu" : "", " --test_filter=", filter, "\n");
}

void print_briefly(const std::string& case_name) {
  if (testing::is_a_rank()) return;
  ::testing::TestEventListeners& listeners = ::testing::UnitTest::GetInstance()->listeners();
  delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new Console(case_name));
  print_note_on_fatal_signals();
}

}  // namespace ampguard::harness

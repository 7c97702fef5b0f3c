#include "kernels/testing/records.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <iomanip>
#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <regex>
#include <sstream>
#include <utility>

#include "tools/build/build_settings.h"

namespace ampguard::testing {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFormatVersion = 3;
const std::time_t kStartOfProcess = std::time(nullptr);

// A flag for warnings changes no result, so builds that differ only in those count as one.
std::vector<std::string> entries_of(const char* list) {
  static const std::regex kForWarnings("^(--(copt|cxxopt)=)?(-W(?![lap],)|-fcolor-diagnostics)");
  std::vector<std::string> entries;
  std::istringstream lines(list);
  for (std::string line; std::getline(lines, line);) {
    if (!line.empty() && !std::regex_search(line, kForWarnings)) entries.push_back(line);
  }
  return entries;
}

std::string as_a_word(const std::string& text) {
  return std::regex_match(text, std::regex("[-\\w@%+=:,./]+")) ? text : quoted_for_shell(text);
}

// A rerun passes again the flags that a .bazelrc has too. The compiler heeds the last of a kind, so that one is kept.
std::string flags_as_text() {
  const std::vector<std::string> flags = entries_of(kBuildSettings.flags);
  std::string text;
  for (auto flag = flags.begin(); flag != flags.end(); ++flag) {
    if (std::find(flag + 1, flags.end(), *flag) == flags.end()) text += (text.empty() ? "" : " ") + as_a_word(*flag);
  }
  return text;
}

std::string date_of_process() {
  std::tm utc = {};
  std::ostringstream text;
  text << std::put_time(gmtime_r(&kStartOfProcess, &utc), "%FT%TZ");
  return text.str();
}

std::string full_name(const ::testing::TestInfo& test) {
  return std::string(test.test_suite_name()) + "." + test.name();
}

class Recorder final : public ::testing::EmptyTestEventListener {
 public:
  Recorder(std::string digest, std::function<Environment()> environment, MessageOf message_of)
      : digest_(std::move(digest)), environment_(std::move(environment)), message_of_(std::move(message_of)) {}

  void OnTestStart(const ::testing::TestInfo& test) override { current_test_ = full_name(test); }

  // GoogleTest reports an exception that ends a test from inside its catch block, as a failure with no file.
  void OnTestPartResult(const ::testing::TestPartResult& part) override {
    if (!part.fatally_failed() || part.file_name() != nullptr || !std::current_exception()) return;
    try {
      throw;
    } catch (const std::exception& error) {
      exceptions_.emplace(current_test_, message_of_(error));
    } catch (...) {
      exceptions_.emplace(current_test_, "an exception that is no std::exception");
    }
  }

  // The record is made at the end, so that no test finds CUDA already started. GoogleTest tells listeners of the end
  // in reverse order, so this one comes before the one that writes the XML file.
  void OnTestIterationEnd(const ::testing::UnitTest& all, int /*iteration*/) override {
    Json record = {{"file", ""}, {"tests", Json::array()}, {"exceptions", std::exchange(exceptions_, {})}};
    for (int index = 0; index < all.total_test_suite_count(); ++index) {
      const ::testing::TestSuite& suite = *all.GetTestSuite(index);
      for (int number = 0; number < suite.total_test_count(); ++number) {
        const ::testing::TestInfo& test = *suite.GetTestInfo(number);
        if (std::string_view(test.file()).ends_with("_test.cc")) record["file"] = test.file();
        record["tests"].push_back(full_name(test));
      }
    }
    ::testing::Test::RecordProperty("ampguard_tests", serialize_record(record, digest_, environment_()));
  }

 private:
  std::string digest_;
  std::function<Environment()> environment_;
  MessageOf message_of_;
  std::string current_test_;
  std::map<std::string, std::string> exceptions_;
};

}  // namespace

std::string quoted_for_shell(const std::string& word) {
  return "'" + std::regex_replace(word, std::regex("'"), R"('\'')") + "'";
}

std::string as_it_was_built(const std::string& command) {
  std::string text;
  for (const std::string& variable : entries_of(kBuildSettings.variables)) {
    const size_t value = variable.find('=') + 1;
    text += variable.substr(0, value) + as_a_word(variable.substr(value)) + " ";
  }
  text += command;
  for (const std::string& option : entries_of(kBuildSettings.options)) text += " " + as_a_word(option);
  return text;
}

std::string serialize_record(Json record, const std::string& digest, const Environment& environment) {
  static const std::string process = std::to_string(std::random_device()()) + std::to_string(std::random_device()());
  record["format"] = kFormatVersion;
  record["date"] = date_of_process();
  record["sources"] = digest;
  record["build"] = {{"system", kBuildSettings.system},
                     {"variables", entries_of(kBuildSettings.variables)},
                     {"options", entries_of(kBuildSettings.options)}};
  record["process"] = process;
  record["environment"] = {{"libtorch", environment.libtorch}, {"cuda", environment.cuda.runtime_version},
                           {"cudnn", environment.cudnn},       {"driver", environment.cuda.driver_version},
                           {"gpus", environment.cuda.gpus},    {"compiler", kBuildSettings.compiler},
                           {"flags", flags_as_text()}};
  return record.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

void init_googletest(int& argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  // GoogleTest writes its file last, so after a crash an earlier run's pass would still be lying there.
  if (const std::string output = GTEST_FLAG_GET(output); output.starts_with("xml:")) unlink(output.c_str() + 4);
}

int run_tests(int argc, char** argv, const std::string& digest, const std::function<Environment()>& environment,
              const MessageOf& message_of) {
  init_googletest(argc, argv);
  ::testing::UnitTest::GetInstance()->listeners().Append(new Recorder(digest, environment, message_of));
  return RUN_ALL_TESTS();
}

}  // namespace ampguard::testing

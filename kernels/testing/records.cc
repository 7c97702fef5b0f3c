#include "kernels/testing/records.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <random>
#include <utility>

namespace ampguard::testing {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFormatVersion = 1;

class Recorder final : public ::testing::EmptyTestEventListener {
 public:
  Recorder(std::string digest, std::function<Environment()> environment)
      : digest_(std::move(digest)), environment_(std::move(environment)) {}

  // At the end, so that no test finds CUDA already started. A listener that was added later hears of it earlier than
  // the one that writes the file.
  void OnTestIterationEnd(const ::testing::UnitTest& all, int /*iteration*/) override {
    Json record = {{"file", ""}, {"tests", Json::array()}};
    for (int index = 0; index < all.total_test_suite_count(); ++index) {
      const ::testing::TestSuite& suite = *all.GetTestSuite(index);
      for (int number = 0; number < suite.total_test_count(); ++number) {
        const ::testing::TestInfo& test = *suite.GetTestInfo(number);
        if (std::string_view(test.file()).ends_with("_test.cc")) record["file"] = test.file();
        record["tests"].push_back(std::string(suite.name()) + "." + test.name());
      }
    }
    ::testing::Test::RecordProperty("ampguard_tests", sealed_record(record, digest_, environment_()));
  }

 private:
  std::string digest_;
  std::function<Environment()> environment_;
};

}  // namespace

std::string sealed_record(Json record, const std::string& digest, const Environment& environment) {
  static const std::string process = std::to_string(std::random_device()()) + std::to_string(std::random_device()());
  record["format"] = kFormatVersion;
  record["sources"] = digest;
  record["process"] = process;
  record["environment"] = {{"libtorch", environment.libtorch},
                           {"cuda", environment.cuda.runtime_version},
                           {"cudnn", environment.cudnn},
                           {"driver", environment.cuda.driver_version},
                           {"gpus", environment.cuda.gpus}};
  return record.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

int run_tests(int argc, char** argv, const std::string& digest, const std::function<Environment()>& environment) {
  ::testing::InitGoogleTest(&argc, argv);
  // GoogleTest writes its file last, so after a crash an earlier run's pass would still be lying there.
  if (const std::string output = GTEST_FLAG_GET(output); output.starts_with("xml:")) unlink(output.c_str() + 4);
  ::testing::UnitTest::GetInstance()->listeners().Append(new Recorder(digest, environment));
  return RUN_ALL_TESTS();
}

}  // namespace ampguard::testing

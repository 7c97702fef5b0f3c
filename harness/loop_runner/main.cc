// This is the main() of a loop's program. It makes a GoogleTest test of each scenario on each back end.
#include <gtest/gtest.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <string_view>

#include "ampguard/testing/environment.h"
#include "ampguard/testing/exception_message.h"
#include "ampguard/testing/on_ranks.h"
#include "harness/loop_runner/child_process.h"
#include "harness/loop_runner/table.h"
#include "harness/quick_exit.h"
#include "harness/record.h"
#include "harness/registration.h"

namespace ampguard::harness {
namespace {

using OrderedJson = nlohmann::ordered_json;

// A child looks at the GPUs, because this process must not start CUDA.
testing::Environment environment_from_a_child() {
  const auto describe = [] {
    const testing::Environment found = testing::environment();
    return OrderedJson{found.libtorch, found.cudnn, found.cuda.runtime_version, found.cuda.driver_version,
                       found.cuda.gpus}
        .dump();
  };
  const ChildEnding ending = in_a_child(describe, kTimeToStart);
  TORCH_CHECK(ending.answer, "the process that looked for GPUs ", ending.how);
  const auto fields = OrderedJson::parse(*ending.answer);
  testing::Environment environment{.libtorch = fields[0], .cudnn = fields[1], .cuda = {}};
  fields[2].get_to(environment.cuda.runtime_version);
  fields[3].get_to(environment.cuda.driver_version);
  fields[4].get_to(environment.cuda.gpus);
  return environment;
}

// docs/suite/results.md describes the record.
std::string record_of(const NamedScenario& scenario, const std::vector<NamedScenario>& all,
                      testing::BackendName backend, const LoopResult& result) {
  static const testing::Environment kEnvironment = environment_from_a_child();
  OrderedJson names = OrderedJson::array();
  for (const NamedScenario& each : all) names.push_back(each.name);
  const Explanation& cause = result.cause;
  const OrderedJson record = {
      {"case", name_of_case(loop_file())},
      {"check", scenario.name},
      {"checks", names},
      {"backend", to_string(backend)},
      {"status", to_string(result.status)},
      {"reason", result.reason},
      {"exception", result.exception},
      {"report", harness::record_of(scenario.report)},
      {"scenario",
       {{"case", scenario.case_name},
        {"given", scenario.check.scenario->given},
        {"accepted", result.accepted},
        {"cause", {{"id", cause.id}, {"order", cause.order}, {"title", cause.title}, {"fix", cause.fix}}}}}};
  return with_its_sources(record, kEnvironment);
}

void conclude_test(const LoopResult& result, testing::BackendName backend) {
  if (result.status == LoopStatus::kNotRun) {
    testing::report_not_run(backend, result.reason);
  } else if (result.status == LoopStatus::kNotOffered) {
    GTEST_SKIP() << to_string(result.status) << ": " << result.reason;
  } else if (result.status == LoopStatus::kWrong) {
    ADD_FAILURE_AT(loop_file(), 1) << result.cause.title << '\n' << result.reason;
  }
}

int run_loop_program(int argc, char** argv) {
  start_googletest(argc, argv);
  const std::vector<NamedScenario> scenarios = all_scenarios();
  Adapter adapter;
  describe_loop(adapter);
  const std::string flaw = flaw_in(adapter, scenarios);
  TORCH_CHECK(flaw.empty(), flaw);
  if (const std::string_view option = argc == 2 ? argv[1] : ""; option == "--row" || option == "--scenarios") {
    std::cout << (option == "--row" ? "\n" : list_of(scenarios));
    return 0;
  }
  // The first scope registers the simulator's operators, which each scenario's process would otherwise do again.
  if (!testing::is_a_rank()) const simulator::Scope registers_operators;
  LoopJudge judge(adapter);
  LoopTable table(name_of_case(loop_file()));
  for (const NamedScenario& scenario : scenarios) {
    for (const testing::BackendName backend : testing::kAllBackends) {
      register_test(loop_file(), 1, scenario.name, backend, [&, backend] {
        const LoopResult result = judge.judge(scenario, backend);
        table.add(scenario, backend, result);
        ::testing::Test::RecordProperty("ampguard", record_of(scenario, scenarios, backend, result));
        conclude_test(result, backend);
      });
    }
  }
  // An error of the harness itself reaches no row of the table, so this listener prints it.
  struct Errors final : ::testing::EmptyTestEventListener {
    void OnTestPartResult(const ::testing::TestPartResult& part) override {
      if (part.failed() && (part.file_name() == nullptr || std::string_view(part.file_name()) != loop_file())) {
        std::cout << part.message() << '\n';
      }
    }
  };
  ::testing::TestEventListeners& listeners = ::testing::UnitTest::GetInstance()->listeners();
  delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new Errors);
  const int status = RUN_ALL_TESTS();
  std::cout << table.text();
  return status;
}

}  // namespace
}  // namespace ampguard::harness

int main(int argc, char** argv) try {
  return ampguard::harness::run_loop_program(argc, argv);
} catch (const std::exception& error) {
  std::cerr << ampguard::harness::loop_file() << ": " << ampguard::testing::message_of(error) << '\n';
  return 1;
}

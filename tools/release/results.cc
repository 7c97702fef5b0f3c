#include "tools/release/results.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <pugixml.hpp>
#include <regex>

#include "tools/release/json.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

constexpr int kRecordFormat = 1;

struct Record {
  std::string case_name;
  std::string check;
  std::string backend;
  std::vector<std::string> checks;
  Report report;
  CheckRun run;
  Environment environment;
};

void require(bool condition, const std::string& problem) {
  if (!condition) throw std::runtime_error(problem);
}

std::string text_at(const Json& object, const char* key) { return printable(object.at(key).get<std::string>()); }

std::vector<std::string> texts_at(const Json& object, const char* key) {
  auto texts = object.at(key).get<std::vector<std::string>>();
  for (std::string& text : texts) text = printable(text);
  return texts;
}

double number_from(const Json& value) { return value.is_string() ? NAN : value.get<double>(); }

void check_origin(const Json& record, const Results& results) {
  require(record.at("format") == kRecordFormat,
          "it has format " + record.at("format").dump() + ", and this gate reads " + std::to_string(kRecordFormat));
  require(record.at("sources") == results.sources, "it was built from other sources (" +
                                                       text_at(record, "sources").substr(0, 12) +
                                                       ", and this tree is " + results.sources.substr(0, 12) + ")");
}

Arm parse_arm(const Json& json) {
  Arm arm{.steps = {}, .failure = text_at(json, "error")};
  for (const Json& step : json.at("steps")) {
    arm.steps.push_back({.loss = step.at(0).is_null() ? std::nullopt : std::optional(number_from(step.at(0))),
                         .scale = number_from(step.at(1)),
                         .applied = step.at(2).get<bool>()});
  }
  const std::vector<std::string> violations = texts_at(json, "violations");
  if (arm.failure.empty() && !violations.empty()) arm.failure = violations.front();
  for (const Json& count : json.at("launches")) arm.launches += count.get<int32_t>();
  return arm;
}

Record parse_record(const Json& json, const Results& results) {
  check_origin(json, results);
  const Json& report = json.at("report");
  Record record{.case_name = text_at(json, "case"),
                .check = text_at(json, "check"),
                .backend = text_at(json, "backend"),
                .checks = texts_at(json, "checks"),
                .report = {text_at(report, "url"), text_at(report, "symptom"), text_at(report, "cause")},
                .run = {.status = parse_status(text_at(json, "status")),
                        .reason = text_at(json, "reason"),
                        .evidence = text_at(json, "evidence"),
                        .reported = parse_arm(json.at("reported")),
                        .fixed = parse_arm(json.at("fixed"))},
                .environment = {{"gpus", joined(texts_at(json.at("environment"), "gpus"), ", ")}}};
  for (const char* key : {"libtorch", "cuda", "cudnn", "driver"})
    record.environment[key] = text_at(json.at("environment"), key);

  require(results.cases.contains(record.case_name), "this tree has no case " + record.case_name);
  require(is_backend(record.backend), "there is no back end named " + record.backend);
  require(std::ranges::count(record.checks, record.check) == 1, "check " + record.check + " is not one of its case's");
  require(record.backend != "cuda" || record.run.status == Status::kNotRun || !record.environment["gpus"].empty(),
          "it claims a cuda run but names no GPU");
  require(record.backend != "simulated" || record.run.status == Status::kNotRun || record.environment["gpus"].empty(),
          "it names a GPU for a simulated run");
  require(record.run.status != Status::kDoesNotApply || record.backend == "cpu" || record.backend == "emulated",
          "every check applies on " + record.backend);
  return record;
}

void add_record(Results& results, Record record) {
  CaseResults& entry = results.cases.at(record.case_name);
  entry.report = record.report;
  for (const std::string& check : record.checks) {
    if (std::ranges::count(entry.checks, check) == 0) entry.checks.push_back(check);
  }
  if (record.run.status != Status::kNotRun) results.environments[record.environment].insert(record.backend);
  entry.runs[record.backend][record.check].push_back(std::move(record.run));
}

void refuse(Results& results, const std::string& file, const std::exception& error) {
  results.refused.push_back(printable(file + ": " + std::string(error.what()).substr(0, 300)));
}

}  // namespace

void add_bad_ending(Results& results, std::string test, Status status, const std::string& message) {
  const std::string full_name = test;
  for (const std::string_view prefix : {"//cases:", "cases/"}) {
    if (test.starts_with(prefix)) test.erase(0, prefix.size());
  }
  // Bazel calls the second of two shards <test>_shard_2/2. Bounded, as std::regex recurses for each digit.
  test = std::regex_replace(test, std::regex("_shard_[0-9]{1,3}/[0-9]{1,3}$"), "");
  // What follows <family>/<name> is CTest's back end, or Bazel's number of the run.
  const size_t end = test.find_first_of("/ ", test.find('/') + 1);
  const std::string rest = end == std::string::npos ? "" : test.substr(end + 1);
  const auto found = results.cases.find(test.substr(0, end));
  if (found == results.cases.end()) {
    results.other_failures.insert(printable(full_name + ": " + message));
  } else {
    found->second.bad_endings.push_back({status, is_backend(rest) ? rest : "", printable(message)});
  }
}

void add_test_xml(Results& results, const std::string& file, const std::string& content) try {
  require(!content.empty(), "it is empty");
  pugi::xml_document document;
  const pugi::xml_parse_result parsed = document.load_buffer(content.data(), content.size());
  require(parsed,
          "it is truncated or malformed at byte " + std::to_string(parsed.offset) + ": " + parsed.description());
  const pugi::xml_node root = document.document_element();
  require(std::string_view(root.name()).starts_with("testsuite"), "it is not a GoogleTest or JUnit file");
  if (root.attribute("ampguard_gate")) return;  // an earlier verdict's junit.xml

  std::vector<Record> records;
  std::vector<pugi::xml_node> other_failures;
  for (const pugi::xpath_node& found : root.select_nodes("testcase | testsuite/testcase")) {
    const pugi::xml_node test = found.node();
    const pugi::xml_node failure = test.child("failure") ? test.child("failure") : test.child("error");
    const pugi::xml_node property = test.child("properties").find_child_by_attribute("property", "name", "ampguard");
    if (!property) {
      if (failure) other_failures.push_back(failure);
      continue;
    }
    CheckRun& run = records.emplace_back(parse_record(parse_json(property.attribute("value").value()), results)).run;
    if (failure && run.status <= Status::kOpen) {
      run.status = Status::kRegressed;
      run.reason = printable(failure.attribute("message").value());
    }
  }

  for (Record& record : records) add_record(results, std::move(record));
  for (const pugi::xml_node& failure : other_failures) {
    const std::string suite = failure.parent().attribute("classname").value();
    const std::string name = failure.parent().attribute("name").value();
    const std::string message = failure.attribute("message").value();
    // CTest says Timeout. Bazel says so too, or gives the exit code of the SIGALRM with which it ends a test.
    const bool timed_out = message == "Timeout" || message == "Timed out" || message.ends_with("code 142");
    add_bad_ending(results, suite.empty() || suite == name ? name : joined({suite, name}, "."),
                   timed_out ? Status::kTimedOut : Status::kCrashed,
                   message.empty() ? "it failed" : message.substr(0, 300));
  }
} catch (const std::exception& error) {
  refuse(results, file, error);
}

void add_benchmark_json(Results& results, const std::string& file, const std::string& content) try {
  const Json json = parse_json(content);
  check_origin(json, results);
  const std::string hardware = text_at(json, "hardware");
  Benchmarks::mapped_type workloads;
  for (const auto& [workload, figures] : json.items()) {
    for (const char* ratio : {"vs_stock", "vs_chain", "vs_tuned", "of_floor"}) {
      if (figures.is_object() && figures.contains(ratio)) workloads[printable(workload)][ratio] = figures[ratio];
    }
  }
  require(!workloads.empty(), "it holds no ratios");
  results.benchmarks[hardware].merge(workloads);
} catch (const std::exception& error) {
  refuse(results, file, error);
}

}  // namespace ampguard::gate

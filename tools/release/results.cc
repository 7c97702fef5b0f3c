#include "tools/release/results.h"

#include <cmath>
#include <pugixml.hpp>
#include <regex>

#include "tools/release/json.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

namespace fs = std::filesystem;

constexpr int kRecordFormat = 1;

// What one file says of each subject.
using Findings = std::map<std::string, Subject>;

void require(bool condition, const std::string& problem) {
  if (!condition) throw std::runtime_error(problem);
}

std::string text_at(const Json& object, const char* key) { return printable(object.at(key).get<std::string>()); }

std::vector<std::string> texts_at(const Json& object, const char* key) {
  auto texts = object.at(key).get<std::vector<std::string>>();
  for (std::string& text : texts) text = printable(text);
  return texts;
}

std::optional<double> number_from(const Json& value) {
  if (value.is_null()) return std::nullopt;
  return value.is_string() ? NAN : value.get<double>();
}

void check_sources(const std::string& found, const std::string& wanted) {
  require(found == wanted, "it was built from other sources, pins or build files (" + found.substr(0, 12) +
                               ", and this tree is " + wanted.substr(0, 12) + ")");
}

void check_origin(const Json& record, const std::string& sources) {
  require(record.at("format") == kRecordFormat,
          "it has format " + record.at("format").dump() + ", and this gate reads " + std::to_string(kRecordFormat));
  check_sources(text_at(record, "sources"), sources);
}

Arm parse_arm(const Json& json) {
  Arm arm{.steps = {}, .failure = text_at(json, "error")};
  for (const Json& step : json.at("steps")) {
    arm.steps.push_back({.loss = number_from(step.at(0)),
                         .scale = number_from(step.at(1)).value_or(NAN),
                         .applied = step.at(2).get<bool>(),
                         .grad_norm = step.size() > 3 ? number_from(step.at(3)) : std::nullopt});
  }
  const std::vector<std::string> violations = texts_at(json, "violations");
  if (arm.failure.empty() && !violations.empty()) arm.failure = violations.front();
  for (const Json& count : json.at("launches")) arm.launches += count.get<int32_t>();
  return arm;
}

// Bazel and CTest both put a result at <runner>/[cases/]<subject>.
std::string runner_of(const fs::path& file, const Results& tree) {
  for (fs::path above = file.parent_path(); above.has_relative_path(); above = above.parent_path()) {
    for (fs::path below = file.lexically_relative(above).replace_extension(); !below.empty();
         below = below.parent_path()) {
      if (tree.subjects.contains(below)) return above.filename() == "cases" ? above.parent_path() : above;
    }
  }
  return file.parent_path();
}

// A test's name ends with its back end, if it has one.
std::pair<std::string, std::string> backend_and_check(const std::string& test) {
  const size_t slash = test.rfind('/');
  if (slash == std::string::npos || !is_backend(test.substr(slash + 1))) return {kHost, test};
  return {test.substr(slash + 1), test.substr(0, slash)};
}

pugi::xml_attribute property_of(pugi::xml_node node, const char* name) {
  return node.child("properties").find_child_by_attribute("property", "name", name).attribute("value");
}

pugi::xml_node failure_in(pugi::xml_node test) {
  return test.child("failure") ? test.child("failure") : test.child("error");
}

class FileReader {
 public:
  FileReader(const Results& tree, const std::string& file, const std::string& content)
      : tree_(tree),
        file_(file),
        runner_(printable(runner_of(file, tree))),
        content_hash_(std::to_string(std::hash<std::string>()(content))) {
    for (const fs::path& log :
         {fs::path(file).replace_extension(".log"), fs::path(file).replace_filename("test.log")}) {
      if (std::error_code ignored; log_.empty() && fs::is_regular_file(log, ignored)) log_ = log;
    }
  }

  void read(pugi::xml_node root) {
    const pugi::xml_attribute listing = property_of(root, "ampguard_tests");
    const Json program = listing ? parse_json(listing.value()) : Json();
    const std::string program_name = listing ? read_listing(program) : "";
    for (const pugi::xpath_node& found : root.select_nodes("testcase | testsuite/testcase")) {
      const pugi::xml_node test = found.node();
      if (const pugi::xml_attribute record = property_of(test, "ampguard")) {
        read_check(parse_json(record.value()), failure_in(test));
      } else if (listing) {
        read_test(program_name, program, test);
      } else if (const pugi::xml_node failure = failure_in(test)) {
        read_bad_ending(test, failure.attribute("message").value());
      }
    }
  }

  Findings findings;
  std::vector<Trouble> other_failures;

 private:
  CheckRun& add_run(const std::string& name, const std::string& backend, const std::string& check, const Json& record,
                    Status status) {
    Environment environment = {{"gpus", joined(texts_at(record.at("environment"), "gpus"), ", ")}};
    for (const char* key : {"libtorch", "cuda", "cudnn", "driver"})
      environment[key] = text_at(record.at("environment"), key);
    const bool ran = status != Status::kNotRun && status != Status::kDoesNotApply;
    require(backend != "cuda" || !ran || !environment["gpus"].empty(), "it claims a cuda run but names no GPU");
    require(backend != "simulated" || !ran || environment["gpus"].empty(), "it names a GPU for a simulated run");

    Subject& subject = findings[name];
    require(std::ranges::count(subject.checks[backend], check) == 1, "check " + check + " is not one of its case's");
    std::vector<CheckRun>& runs = subject.runs[backend][check];
    require(runs.empty(), "it holds " + check + " on " + backend + " twice");
    return runs.emplace_back(CheckRun{.status = status,
                                      .environment = environment,
                                      .runner = runner_,
                                      .process = record.value("process", content_hash_),
                                      .log = log_});
  }

  void read_check(const Json& record, pugi::xml_node failure) {
    check_origin(record, tree_.sources);
    const std::string name = text_at(record, "case");
    const std::string own_sources = printable(record.value("own_sources", ""));
    require(own_sources.empty() || !tree_.own_sources.empty(),
            "it is a case of another project; name that with --project");
    require(tree_.subjects.contains(name) && tree_.subjects.at(name).part != Part::kTest,
            "this tree has no case " + name);
    check_sources(own_sources, tree_.subjects.at(name).part == Part::kOwnCase ? tree_.own_sources : "");

    const std::string backend = text_at(record, "backend");
    const Status status = parse_status(text_at(record, "status"));
    require(is_backend(backend), "there is no back end named " + backend);
    require(status != Status::kDoesNotApply || backend == "cpu" || backend == "emulated",
            "every check applies on " + backend);
    const Json& report = record.at("report");
    findings[name].report = {text_at(report, "url"), text_at(report, "symptom"), text_at(report, "cause")};
    for (const std::string_view each : kBackends) findings[name].checks[std::string(each)] = texts_at(record, "checks");

    CheckRun& run = add_run(name, backend, text_at(record, "check"), record, status);
    run.reason = text_at(record, "reason");
    run.evidence = text_at(record, "evidence");
    run.reported = parse_arm(record.at("reported"));
    run.fixed = parse_arm(record.at("fixed"));
    run.parts_at = record.value("parts_at", 0);
    if (failure && status <= Status::kOpen) {
      run.status = Status::kRegressed;
      run.reason = printable(failure.attribute("message").value());
    }
  }

  // Returns the program's name. The compiler may have been given its file by a longer path.
  std::string read_listing(const Json& record) {
    check_origin(record, tree_.test_sources);
    const std::string file = "/" + text_at(record, "file");
    const auto found = std::ranges::find_if(tree_.subjects, [&](const auto& entry) {
      return entry.second.part == Part::kTest && file.ends_with("/" + entry.first + ".cc");
    });
    require(found != tree_.subjects.end(), "this tree has no tests in " + file.substr(1));
    for (const std::string& test : texts_at(record, "tests")) {
      const auto [backend, check] = backend_and_check(test);
      findings[found->first].checks[backend].push_back(check);
    }
    return found->first;
  }

  void read_test(const std::string& name, const Json& record, pugi::xml_node test) {
    const auto [backend, check] = backend_and_check(
        printable(joined({test.attribute("classname").value(), test.attribute("name").value()}, ".")));
    const pugi::xml_node outcome = failure_in(test) ? failure_in(test) : test.child("skipped");
    std::string reason = printable(outcome.attribute("message").value());
    Status status = failure_in(test) ? Status::kRegressed : outcome ? Status::kDoesNotApply : Status::kVerified;
    if (const size_t at = reason.find("\nnot run"); at != std::string::npos && !failure_in(test)) {
      status = Status::kNotRun;
      reason.erase(0, at + 1);
    }
    if (std::string_view(test.attribute("status").value()) == "notrun") {
      status = Status::kNotRun;
      reason = "it is disabled";
    }
    add_run(name, backend, check, record, status).reason = reason;
  }

  void read_bad_ending(pugi::xml_node test, const std::string& full_message) {
    const std::string suite = test.attribute("classname").value();
    const std::string short_name = test.attribute("name").value();
    const std::string name = suite.empty() || suite == short_name ? short_name : joined({suite, short_name}, ".");
    const std::string message = full_message.empty() ? "it failed" : printable(full_message.substr(0, 300));
    // CTest says Timeout. Bazel says so too, or gives the exit code of the SIGALRM with which it ends a test.
    const bool timed_out = message == "Timeout" || message == "Timed out" || message.ends_with("code 142");

    // Bazel calls the second of two shards <test>_shard_2/2. Bounded, as std::regex recurses for each digit.
    std::string path = std::regex_replace(name, std::regex("^cases/|_shard_[0-9]{1,3}/[0-9]{1,3}$"), "");
    // What follows the subject is CTest's back end, or Bazel's number of the run.
    for (size_t end = 0; end != std::string::npos;) {
      end = path.find_first_of("/ ", end + 1);
      if (!tree_.subjects.contains(path.substr(0, end))) continue;
      const std::string rest = end == std::string::npos ? "" : path.substr(end + 1);
      findings[path.substr(0, end)].bad_endings.push_back({timed_out ? Status::kTimedOut : Status::kCrashed,
                                                           is_backend(rest) ? rest : "", message, printable(file_),
                                                           log_});
      return;
    }
    other_failures.push_back({printable(name.substr(0, 300)), message, log_});
  }

  const Results& tree_;
  std::string file_;
  std::string runner_;
  std::string content_hash_;
  fs::path log_;
};

void merge(Results& results, Subject& into, Subject&& from) {
  if (!from.runs.empty()) into.report = from.report;
  for (const auto& [backend, checks] : from.checks) {
    for (const std::string& check : checks) {
      if (std::ranges::count(into.checks[backend], check) == 0) into.checks[backend].push_back(check);
    }
  }
  for (auto& [backend, checks] : from.runs) {
    for (auto& [check, runs] : checks) {
      CheckRun& run = runs.front();
      if (run.status != Status::kNotRun && into.part != Part::kTest)
        results.environments[run.environment].insert(backend);
      into.runs[backend][check].push_back(std::move(run));
    }
  }
  into.bad_endings.insert(into.bad_endings.end(), from.bad_endings.begin(), from.bad_endings.end());
}

void refuse(Results& results, const std::string& file, const std::exception& error) {
  results.refused.push_back({printable(file), printable(std::string(error.what()).substr(0, 300))});
}

}  // namespace

void add_test_xml(Results& results, const std::string& file, const std::string& content) try {
  require(!content.empty(), "it is empty");
  pugi::xml_document document;
  const pugi::xml_parse_result parsed = document.load_buffer(content.data(), content.size());
  require(parsed,
          "it is truncated or malformed at byte " + std::to_string(parsed.offset) + ": " + parsed.description());
  const pugi::xml_node root = document.document_element();
  require(std::string_view(root.name()).starts_with("testsuite"), "it is not a GoogleTest or JUnit file");
  require(!root.next_sibling(), "it holds more than one document");
  // An earlier verdict's junit.xml, of this release or of an older one.
  if (std::string_view(root.attribute("name").value()) == "ampguard gate" || root.attribute("ampguard_gate")) return;

  // So that the current folder can be a runner too.
  FileReader reader(results, file.starts_with("./") ? file : (fs::path(".") / file).string(), content);
  reader.read(root);
  for (auto& [name, subject] : reader.findings) merge(results, results.subjects.at(name), std::move(subject));
  results.other_failures.insert(results.other_failures.end(), reader.other_failures.begin(),
                                reader.other_failures.end());
  if (const double seconds = root.attribute("time").as_double(); seconds > 0 && seconds < 1e7)
    results.seconds += seconds;
} catch (const std::exception& error) {
  refuse(results, file, error);
}

void complete_environments(Results& results) {
  std::map<std::string, std::string> libtorch_of_runner;
  std::vector<CheckRun*> lacking;
  for (auto& [name, subject] : results.subjects) {
    for (auto& [backend, checks] : subject.runs) {
      for (auto& [check, runs] : checks) {
        for (CheckRun& run : runs) {
          const std::string& libtorch = run.environment.at("libtorch");
          if (libtorch.empty()) lacking.push_back(&run);
          if (!libtorch.empty()) libtorch_of_runner.emplace(run.runner, libtorch);
        }
      }
    }
  }
  for (CheckRun* run : lacking) run->environment["libtorch"] = libtorch_of_runner[run->runner];
}

void add_benchmark_json(Results& results, const std::string& file, const std::string& content) try {
  const Json json = parse_json(content);
  check_origin(json, results.sources);
  auto workloads = results.benchmarks.contains(text_at(json, "hardware"))
                       ? results.benchmarks.at(text_at(json, "hardware"))
                       : Benchmarks::mapped_type();
  bool any = false;
  for (const auto& [workload, figures] : json.items()) {
    for (const char* ratio : kRatios) {
      if (!figures.is_object() || !figures.contains(ratio)) continue;
      const double value = figures[ratio];
      double& lowest = workloads[printable(workload)].try_emplace(ratio, value).first->second;
      lowest = std::min(lowest, value);
      any = true;
    }
  }
  require(any, "it holds no ratios");
  results.benchmarks[text_at(json, "hardware")] = workloads;
} catch (const std::exception& error) {
  refuse(results, file, error);
}

}  // namespace ampguard::gate

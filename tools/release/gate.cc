#include "tools/release/gate.h"

#include <CLI/CLI.hpp>
#include <chrono>
#include <ctime>
#include <iomanip>
#include <list>
#include <ostream>
#include <sstream>

#include "tools/release/inputs.h"
#include "tools/release/machine.h"
#include "tools/release/reports.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

namespace fs = std::filesystem;

// Where the last verdict waits while there is no new one. It may be the only copy of the baseline.
constexpr const char* kSetAside = "verdict.previous";

struct Request {
  Rules rules;
  std::vector<std::string> required = {"cuda"};
  fs::path out;
  std::vector<fs::path> results;
  std::vector<fs::path> history;
  std::optional<fs::path> baseline;
  std::optional<fs::path> fleet;
  std::optional<fs::path> project;
};

void declare_options(CLI::App& app, Request& request) {
  app.add_option("--out", request.out, "Folder for verdict.json, junit.xml, summary.md and report.html")->required();
  CLI::Option* require = app.add_option("--require", request.required, "Back ends on which every case must pass")
                             ->delimiter(',')
                             ->check(CLI::IsMember(std::vector<std::string>(kBackends.begin(), kBackends.end())))
                             ->default_str("cuda");
  app.add_option("--fleet", request.fleet, "A file of the environments that a release needs, and of its quarantine")
      ->excludes(require);
  app.add_option("--project", request.project, "A project whose own cases are judged together with ampguard's");
  app.add_option("--results", request.results, "Judge these folders or archives of results and run nothing");
  app.add_option("--baseline", request.baseline, "An earlier verdict.json to compare with");
  app.add_option("--history", request.history, "Earlier verdict.json files, for each case's history in the report");
  app.add_option("--repeat", request.rules.repeat, "Runs that each check needs; mixed results are flaky")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  app.add_flag("--allow-open", request.rules.allow_open, "Let known bugs that have no fix yet pass");
  app.add_option("--max-slowdown", request.rules.max_slowdown, "Share by which a benchmark ratio may fall")
      ->check(CLI::Range(0.0, 1.0))
      ->capture_default_str();
  app.footer("Exit status: 0 to release, 1 to block, 2 for wrong usage or unreadable input.");
}

// Before anything can go wrong, also with the other arguments, so that no earlier pass is left behind.
// tools/gate does the same before it builds this program.
void withdraw_last_verdict(const std::vector<std::string>& arguments) {
  if (std::ranges::count(arguments, "--help") + std::ranges::count(arguments, "-h") > 0) return;
  for (size_t index = 0; index < arguments.size(); ++index) {
    fs::path out = arguments[index].starts_with("--out=") ? arguments[index].substr(6) : "";
    if (arguments[index] == "--out" && index + 1 < arguments.size()) out = arguments[index + 1];
    if (!fs::is_directory(out)) continue;
    if (fs::exists(out / "verdict.json")) fs::rename(out / "verdict.json", out / kSetAside);
    for (const char* name : {"junit.xml", "summary.md", "report.html"}) fs::remove(out / name);
  }
}

// What a variable that was never set leaves in a script.
void refuse_empty_values(const std::vector<std::string>& arguments) {
  for (size_t index = 0; index < arguments.size(); ++index) {
    const std::string& word = arguments[index];
    const bool bare_option = word.starts_with("--") && word.find('=') == word.size() - 1;
    if (!word.empty() && !bare_option) continue;
    throw std::runtime_error((bare_option ? word
                              : index > 0 ? arguments[index - 1]
                                          : "tools/gate") +
                             " is given an empty value");
  }
}

template <class Parse>
auto read_input(const char* role, const fs::path& path, const fs::path& out, const Parse& parse) try {
  const bool set_aside =
      fs::weakly_canonical(fs::absolute(path)) == fs::weakly_canonical(fs::absolute(out / "verdict.json"));
  return parse(read_file(set_aside ? out / kSetAside : path));
} catch (const std::exception& error) {
  throw std::runtime_error(std::string("the ") + role + " " + path.string() + " cannot be used: " + error.what());
}

std::string now_in_utc() {
  const std::time_t now = std::time(nullptr);
  return (std::ostringstream() << std::put_time(std::gmtime(&now), "%F %T")).str();
}

int run_request(const fs::path& root, Request request, std::ostream& out) {
  const auto start = std::chrono::steady_clock::now();
  Rules& rules = request.rules;
  rules.columns = columns_for(request.required);
  if (request.fleet)
    read_input("fleet", *request.fleet, request.out, [&](const std::string& text) { read_fleet(rules, text); });
  if (rules.required().empty()) throw std::runtime_error("--require names no back end");
  std::optional<EarlierVerdict> baseline;
  if (request.baseline) baseline = read_input("baseline", *request.baseline, request.out, parse_baseline);
  std::list<EarlierVerdict> history;
  for (const fs::path& path : request.history)
    history.push_back(read_input("earlier verdict", path, request.out, parse_verdict));
  history.sort([](const EarlierVerdict& left, const EarlierVerdict& right) { return left.date < right.date; });

  const Tree tree = {root, request.project};
  Results results = describe_tree(tree);
  Occasion occasion = {.date = now_in_utc(),
                       .commit = commit_of(root),
                       .project_commit = tree.project ? commit_of(*tree.project) : "",
                       .ran_here = request.results.empty(),
                       .obstacle = ""};
  fs::create_directories(request.out);
  if (occasion.ran_here && rules.backends().back() == "cuda") occasion.obstacle = gpu_obstacle();
  if (occasion.ran_here && occasion.obstacle.empty()) {
    request.results = {fs::absolute(request.out) / "results"};
    run_suite(tree, rules, request.results.front());
  }
  read_results(results, request.results);
  occasion.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

  const Verdict verdict = judge(results, tree, rules, baseline, occasion);
  write_file(request.out / "report.html", report_html(verdict, results, {history.begin(), history.end()}, request.out));
  write_file(request.out / "summary.md", summary_markdown(verdict, results));
  write_file(request.out / "junit.xml", junit_xml(verdict));
  write_file(request.out / "verdict.json", verdict_json(verdict, results));
  fs::remove(request.out / kSetAside);
  out << terminal_table(verdict) << "Report: " << printable((request.out / "report.html").string()) << '\n';
  if (!results.refused.empty()) return 2;
  return verdict.passed() ? 0 : 1;
}

}  // namespace

int run_gate(const fs::path& root, const std::vector<std::string>& arguments, std::ostream& out, std::ostream& errors) {
  CLI::App app("Builds and runs the cases and tests, uncached, and says whether this tree can be released.",
               "tools/gate");
  Request request;
  declare_options(app, request);
  try {
    withdraw_last_verdict(arguments);
    refuse_empty_values(arguments);
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
    return run_request(root, request, out);
  } catch (const CLI::ParseError& error) {
    return app.exit(error, out, errors) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    errors << "tools/gate: " << printable(error.what()) << '\n';
    return 2;
  }
}

}  // namespace ampguard::gate

#include "tools/release/gate.h"

#include <CLI/CLI.hpp>
#include <fstream>
#include <ostream>

#include "tools/release/inputs.h"
#include "tools/release/machine.h"
#include "tools/release/reports.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

namespace fs = std::filesystem;

struct Request {
  Rules rules;
  fs::path out;
  std::vector<fs::path> results;
  std::optional<fs::path> baseline;
};

void declare_options(CLI::App& app, Request& request) {
  app.add_option("--out", request.out, "Folder for verdict.json, junit.xml, summary.md and report.html")->required();
  app.add_option("--require", request.rules.required, "Back ends on which every case must pass")
      ->delimiter(',')
      ->check(CLI::IsMember(std::vector<std::string>(kBackends.begin(), kBackends.end())))
      ->default_str("cuda");
  app.add_option("--results", request.results, "Judge these folders or archives of results and run nothing");
  app.add_option("--baseline", request.baseline, "An earlier verdict.json to compare with");
  app.add_option("--repeat", request.rules.repeat, "Runs that each check needs; mixed results are flaky")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  app.add_flag("--allow-open", request.rules.allow_open, "Let known bugs that have no fix yet pass");
  app.add_option("--max-slowdown", request.rules.max_slowdown, "Share by which a benchmark ratio may fall")
      ->check(CLI::Range(0.0, 1.0))
      ->capture_default_str();
  app.footer("Exit status: 0 to release, 1 to block, 2 for wrong usage or unreadable input.");
}

std::optional<Baseline> read_baseline(const std::optional<fs::path>& path) try {
  return path ? std::optional(parse_baseline(read_file(*path))) : std::nullopt;
} catch (const std::exception& error) {
  throw std::runtime_error("the baseline " + path->string() + " cannot be used: " + error.what());
}

// Through a rename, so that a reader never sees half of it.
void write_file(const fs::path& path, const std::string& content) {
  const fs::path partial = path.string() + ".partial";
  std::ofstream file(partial, std::ios::binary);
  file << content;
  file.close();
  if (!file) throw std::runtime_error("cannot write " + path.string());
  fs::rename(partial, path);
}

int run_request(const fs::path& root, Request request, std::ostream& out) {
  std::vector<std::string> in_order;
  for (const std::string_view backend : kBackends) {
    if (std::ranges::count(request.rules.required, backend) > 0) in_order.emplace_back(backend);
  }
  if (in_order.empty()) throw std::runtime_error("--require names no back end");
  request.rules.required = in_order;
  const std::optional<Baseline> baseline = read_baseline(request.baseline);

  // A run that dies from here on must not leave an earlier pass behind. The baseline may be one, and is kept.
  fs::create_directories(request.out);
  for (const char* name : {"verdict.json", "junit.xml", "summary.md", "report.html"}) {
    const fs::path old = request.out / name;
    if (!request.baseline || !fs::exists(old) || !fs::equivalent(old, *request.baseline)) fs::remove(old);
  }

  Results results = describe_tree(root);
  std::string obstacle;
  if (!request.results.empty()) {
    read_results(results, request.results);
  } else {
    if (in_order.back() == "cuda") obstacle = gpu_obstacle();
    if (obstacle.empty()) run_cases(results, root, request.rules, fs::absolute(request.out) / "results");
  }

  Verdict verdict = judge(results, request.rules, baseline, obstacle);
  verdict.commit = commit_of(root);
  write_file(request.out / "report.html", report_html(verdict, results));
  write_file(request.out / "summary.md", summary_markdown(verdict, results));
  write_file(request.out / "junit.xml", junit_xml(verdict));
  write_file(request.out / "verdict.json", verdict_json(verdict, results));
  out << terminal_table(verdict) << "Report: " << printable((request.out / "report.html").string()) << '\n';
  if (!results.refused.empty()) return 2;
  return verdict.passed() ? 0 : 1;
}

}  // namespace

int run_gate(const fs::path& root, const std::vector<std::string>& arguments, std::ostream& out, std::ostream& errors) {
  CLI::App app("Builds and runs the cases, uncached, and says whether this tree can be released.", "tools/gate");
  Request request;
  declare_options(app, request);
  try {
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

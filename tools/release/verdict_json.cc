// verdict.json. Users keep these as baselines, so every later release has to read them; see docs/library/formats.md.
#include "tools/release/json.h"
#include "tools/release/reports.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

using Ordered = nlohmann::ordered_json;

constexpr int kFormatVersion = 1;

Ordered cells_of(const std::map<std::string, Row>& rows) {
  Ordered json = Ordered::object();
  for (const auto& [name, row] : rows) {
    for (const auto& [column, cell] : row.cells) {
      Ordered& entry =
          json[name][column] = {{"status", to_string(cell.status)}, {"check", cell.check}, {"reason", cell.reason}};
      if (cell.quarantined) entry["quarantined"] = true;
      if (!cell.open_checks.empty()) entry["open_checks"] = cell.open_checks;
    }
  }
  return json;
}

std::set<std::string> printable_set(const Json& list) {
  std::set<std::string> texts;
  for (const std::string& text : list.get<std::vector<std::string>>()) texts.insert(printable(text));
  return texts;
}

EarlierVerdict read_verdict(const Json& json) {
  if (json.at("format") != kFormatVersion) {
    throw std::runtime_error("it has format " + json.at("format").dump() + ", and this gate reads " +
                             std::to_string(kFormatVersion));
  }
  EarlierVerdict verdict{.date = printable(json.value("date", "")),
                         .commit = printable(json.value("commit", "unknown")),
                         .cases = {},
                         .benchmarks = {},
                         .text = json.dump()};
  const Json fleet = json.value("fleet", Json::object());
  const Json checks = json.value("checks", Json::object());
  for (const auto& [name, cells] : json.at("cases").get<Json::object_t>()) {
    EarlierCase& entry = verdict.cases[printable(name)];
    if (checks.contains(name)) entry.checks = printable_set(checks.at(name));
    for (const std::string& column : json.at("required").get<std::vector<std::string>>()) {
      const Json& cell = cells.at(column);
      entry.cells[printable(column)] = {
          .backend = fleet.contains(column) ? fleet.at(column).at("backend").get<std::string>() : column,
          .status = parse_status(cell.at("status")),
          .open_checks =
              cell.contains("open_checks") ? std::optional(printable_set(cell.at("open_checks"))) : std::nullopt};
      if (const std::string check = cell.value("check", ""); !check.empty()) entry.checks.insert(printable(check));
    }
  }
  for (const auto& [hardware, workloads] : json.at("benchmarks").get<Benchmarks>()) {
    for (const auto& [workload, ratios] : workloads)
      verdict.benchmarks[printable(hardware)][printable(workload)] = ratios;
  }
  return verdict;
}

}  // namespace

std::string verdict_json(const Verdict& verdict, const Results& results) {
  const Rules& rules = verdict.rules;
  Ordered json = {{"format", kFormatVersion},      {"verdict", verdict.passed() ? "pass" : "block"},
                  {"required", rules.required()},  {"cases_alone", verdict.cases_alone},
                  {"repeat", rules.repeat},        {"allow_open", rules.allow_open},
                  {"date", verdict.occasion.date}, {"commit", verdict.occasion.commit},
                  {"sources", results.sources}};
  if (!results.own_sources.empty())
    json["project"] = {{"commit", verdict.occasion.project_commit}, {"sources", results.own_sources}};
  for (const char* list : {"causes", "blockers", "quarantine", "environments"}) json[list] = Ordered::array();
  for (const Cause& cause : verdict.causes) {
    json["causes"].push_back({{"title", cause.title}, {"detail", cause.detail}, {"count", cause.blockers.size()}});
  }
  for (const Blocker& blocker : verdict.blockers) {
    json["blockers"].push_back({{"subject", blocker.subject}, {"reason", blocker.reason}, {"rerun", blocker.rerun}});
  }
  for (const auto& [entry, state] : verdict.quarantine) {
    json["quarantine"].push_back({{"case", entry.subject},
                                  {"check", entry.check},
                                  {"environment", entry.environment},
                                  {"reason", entry.reason},
                                  {"until", entry.until},
                                  {"state", state}});
  }
  for (const auto& [environment, backends] : results.environments)
    json["environments"].emplace_back(environment)["backends"] = backends;
  for (const Column& column : rules.is_fleet ? rules.columns : std::vector<Column>()) {
    json["fleet"][column.name] = {{"backend", column.backend}, {"gpu", column.gpu}, {"libtorch", column.libtorch}};
  }
  json["cases"] = cells_of(verdict.cases);
  json["tests"] = cells_of(verdict.tests);
  json["checks"] = Ordered::object();
  for (const auto& [name, row] : verdict.cases) json["checks"][name] = row.checks;
  json["benchmarks"] = results.benchmarks;
  if (const std::optional<Changes>& changes = verdict.changes) {
    json["changes"] = {{"newly_failing", changes->newly_failing},
                       {"fixed", changes->fixed},
                       {"added", changes->added},
                       {"removed", changes->removed},
                       {"slower", changes->slower},
                       {"not_compared", changes->not_compared}};
    if (!changes->removed_checks.empty()) json["changes"]["removed_checks"] = changes->removed_checks;
  }
  if (verdict.baseline && !verdict.passed()) json["baseline"] = Ordered::parse(verdict.baseline->text);
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

EarlierVerdict parse_verdict(const std::string& content) { return read_verdict(parse_json(content)); }

EarlierVerdict parse_baseline(const std::string& content) {
  const Json json = parse_json(content);
  EarlierVerdict baseline = read_verdict(json);
  if (json.contains("baseline")) return parse_baseline(json.at("baseline").dump());
  // An older release handed on nothing, but it named the cases that it missed.
  for (const std::string& name : printable_set(json.value("/changes/removed"_json_pointer, Json::array())))
    baseline.cases[name];
  return baseline;
}

}  // namespace ampguard::gate

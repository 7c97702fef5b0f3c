// verdict.json. Users keep these as baselines, so every later release has to read them; see docs/formats.md.
#include "tools/release/json.h"
#include "tools/release/reports.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

constexpr int kFormatVersion = 1;

}  // namespace

std::string verdict_json(const Verdict& verdict, const Results& results) {
  using Ordered = nlohmann::ordered_json;
  Ordered json = {{"format", kFormatVersion},
                  {"verdict", verdict.passed() ? "pass" : "block"},
                  {"required", verdict.rules.required},
                  {"repeat", verdict.rules.repeat},
                  {"allow_open", verdict.rules.allow_open},
                  {"commit", verdict.commit},
                  {"sources", results.sources},
                  {"blockers", Ordered::array()},
                  {"environments", Ordered::array()},
                  {"cases", Ordered::object()},
                  {"benchmarks", results.benchmarks}};
  for (const Blocker& blocker : verdict.blockers) {
    json["blockers"].push_back({{"subject", blocker.subject}, {"reason", blocker.reason}, {"rerun", blocker.rerun}});
  }
  for (const auto& [environment, backends] : results.environments) {
    json["environments"].emplace_back(environment)["backends"] = backends;
  }
  for (const auto& [name, cells] : verdict.cells) {
    Ordered& entry = json["cases"][name];
    for (const auto& [backend, cell] : cells) {
      entry[backend] = {{"status", to_string(cell.status)}, {"check", cell.check}, {"reason", cell.reason}};
    }
  }
  if (const std::optional<Changes>& changes = verdict.changes) {
    json["changes"] = {{"newly_failing", changes->newly_failing},
                       {"fixed", changes->fixed},
                       {"added", changes->added},
                       {"removed", changes->removed},
                       {"slower", changes->slower},
                       {"not_compared", changes->not_compared}};
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

Baseline parse_baseline(const std::string& content) {
  const Json json = parse_json(content);
  if (json.at("format") != kFormatVersion) {
    throw std::runtime_error("it has format " + json.at("format").dump() + ", and this gate reads " +
                             std::to_string(kFormatVersion));
  }
  Baseline baseline;
  for (const auto& [name, cells] : json.at("cases").get<Json::object_t>()) {
    auto& statuses = baseline.cases[printable(name)];
    for (const std::string& backend : json.at("required").get<std::vector<std::string>>()) {
      statuses[backend] = parse_status(cells.at(backend).at("status"));
    }
  }
  for (const auto& [hardware, workloads] : json.at("benchmarks").get<Benchmarks>()) {
    for (const auto& [workload, ratios] : workloads)
      baseline.benchmarks[printable(hardware)][printable(workload)] = ratios;
  }
  return baseline;
}

}  // namespace ampguard::gate

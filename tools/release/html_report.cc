#include <inja/inja.hpp>

#include "tools/release/plot.h"
#include "tools/release/report_template.h"
#include "tools/release/reports.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

const char* tone_of(const Cell& cell) {
  if (cell.status == Status::kDoesNotApply) return "quiet";
  if (passes(cell.status)) return "good";
  return cell.blocks || cell.status > Status::kMissing ? "bad" : "quiet";
}

// One run stands for a check: its worst, and of those the one nearest to a GPU.
Json check_view(const CaseResults& results, const std::string& check) {
  const CheckRun* shown = nullptr;
  std::string shown_on;
  for (const std::string_view backend : kBackends) {
    const auto on_backend = results.runs.find(std::string(backend));
    if (on_backend == results.runs.end() || !on_backend->second.contains(check)) continue;
    for (const CheckRun& run : on_backend->second.at(check)) {
      if (run.status == Status::kNotRun || (shown != nullptr && run.status < shown->status)) continue;
      shown = &run;
      shown_on = backend;
    }
  }
  if (shown == nullptr) return nullptr;
  Json plots = Json::array();
  for (const Quantity quantity : {Quantity::kLoss, Quantity::kScale}) {
    if (Json drawn = plot(*shown, quantity); !drawn.is_null()) plots.push_back(std::move(drawn));
  }
  return {{"name", check},
          {"backend", shown_on},
          {"status", to_string(shown->status)},
          {"tone", tone_of({.status = shown->status})},
          {"reason", shown->reason},
          {"evidence", shown->evidence},
          {"symptom", shown->reported.failure},
          {"launches", shown->fixed.launches},
          {"plots", std::move(plots)}};
}

Json case_view(const std::string& name, const std::map<std::string, Cell>& cells, const CaseResults& results) {
  const std::string& url = results.report.url;
  Json view = {{"name", name},
               {"url", url},
               // Any other scheme, such as javascript:, is shown but not linked.
               {"linked", url.starts_with("https://") || url.starts_with("http://")},
               {"symptom", results.report.symptom},
               {"cause", results.report.cause},
               {"evidence", evidence_in(results)},
               {"cells", Json::array()},
               {"checks", Json::array()}};
  for (const std::string_view backend : kBackends) {
    const Cell& cell = cells.at(std::string(backend));
    view["cells"].push_back({{"status", to_string(cell.status)}, {"reason", cell.reason}, {"tone", tone_of(cell)}});
  }
  for (const std::string& check : results.checks) {
    if (Json shown = check_view(results, check); !shown.is_null()) view["checks"].push_back(std::move(shown));
  }
  return view;
}

}  // namespace

std::string report_html(const Verdict& verdict, const Results& results) {
  Json page = {{"passed", verdict.passed()},
               {"headline", headline(verdict)},
               {"commit", verdict.commit},
               {"sources", results.sources.substr(0, 12)},
               {"compared", verdict.changes.has_value()}};
  for (const char* list : {"backends", "blockers", "cases", "changes", "environments", "ratios"})
    page[list] = Json::array();
  for (const std::string_view backend : kBackends) {
    page["backends"].push_back(
        {{"name", backend}, {"required", std::ranges::count(verdict.rules.required, backend) > 0}});
  }
  for (const Blocker& blocker : verdict.blockers) {
    page["blockers"].push_back({{"subject", blocker.subject}, {"reason", blocker.reason}, {"rerun", blocker.rerun}});
  }
  for (const auto& [name, cells] : verdict.cells)
    page["cases"].push_back(case_view(name, cells, results.cases.at(name)));
  for (const auto& [heading, items] : headed_lists(verdict.changes.value_or(Changes{}))) {
    page["changes"].push_back({{"heading", heading}, {"items", items}});
  }
  for (const auto& [environment, backends] : results.environments) {
    Json row = {joined({backends.begin(), backends.end()}, ", ")};
    for (const char* key : {"libtorch", "cuda", "cudnn", "driver", "gpus"}) {
      row.push_back(environment.at(key).empty() ? "none" : environment.at(key));
    }
    page["environments"].push_back(row);
  }
  for (const auto& [hardware, workloads] : results.benchmarks) {
    for (const auto& [workload, ratios] : workloads) {
      Json row = {hardware, workload};
      for (const char* ratio : {"vs_stock", "vs_chain", "vs_tuned", "of_floor"}) {
        row.push_back(ratios.contains(ratio) ? Json(std::round(ratios.at(ratio) * 100) / 100) : Json(""));
      }
      page["ratios"].push_back(row);
    }
  }

  inja::Environment templates;
  templates.set_html_autoescape(true);
  templates.set_trim_blocks(true);
  return templates.render(kReportTemplate, page);
}

}  // namespace ampguard::gate

#include <inja/inja.hpp>
#include <utility>

#include "tools/release/plot.h"
#include "tools/release/report_template.h"
#include "tools/release/reports.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

namespace fs = std::filesystem;

// Up to so many failing cases are shown unfolded.
constexpr size_t kUnfolded = 3;

const char* tone_of(const Cell& cell) {
  if (cell.status == Status::kDoesNotApply) return "quiet";
  if (passes(cell.status)) return "good";
  if (cell.quarantined || (cell.status == Status::kOpen && !cell.blocks)) return "excused";
  return cell.blocks || cell.status > Status::kMissing ? "bad" : "quiet";
}

bool stands_out(const Row& row) {
  return std::ranges::any_of(row.cells, [](const auto& entry) {
    const Cell& cell = entry.second;
    return cell.status == Status::kOpen || cell.status > Status::kMissing;
  });
}

std::string duration(double seconds) {
  const int64_t whole = std::lround(seconds);
  return (whole >= 60 ? std::to_string(whole / 60) + " min " : "") + std::to_string(whole % 60) + " s";
}

// One run stands for a check: its worst, and of those the one nearest to a GPU.
std::pair<const CheckRun*, std::string> run_to_show(const Subject& subject, const std::string& check) {
  std::pair<const CheckRun*, std::string> shown;
  for (const std::string_view backend : kBackends) {
    const auto on_backend = subject.runs.find(std::string(backend));
    if (on_backend == subject.runs.end() || !on_backend->second.contains(check)) continue;
    for (const CheckRun& run : on_backend->second.at(check)) {
      if (run.status != Status::kNotRun && (shown.first == nullptr || run.status >= shown.first->status))
        shown = {&run, std::string(backend)};
    }
  }
  return shown;
}

// The values that the template is filled with.
class Page {
 public:
  Page(const Verdict& verdict, const Results& results, const std::vector<EarlierVerdict>& history, const fs::path& out)
      : verdict_(verdict), results_(results), history_(history), out_(fs::absolute(out)) {}

  Json view() const {
    const Occasion& occasion = verdict_.occasion;
    Json page = {
        {"passed", verdict_.passed()},
        {"headline", headline(verdict_)},
        {"date", occasion.date},
        {"duration", occasion.ran_here ? duration(occasion.seconds) : duration(results_.seconds) + " in the tests"},
        {"commit", occasion.commit},
        {"project_commit", occasion.project_commit},
        {"sources", results_.sources.substr(0, 12)},
        {"compared", verdict_.changes.has_value()},
        {"earlier", history_.size()}};
    for (const char* list : {"versions", "logs", "causes", "columns", "quarantine", "changes", "groups", "ratios"})
      page[list] = Json::array();
    for (const auto& [environment, backends] : results_.environments)
      page["versions"].push_back(versions(environment, backends));
    for (const fs::path& log : results_.logs) {
      const fs::path name = log.has_filename() ? log : log.parent_path();
      page["logs"].push_back(
          {{"name", printable((name.parent_path().filename() / name.filename()).string())}, {"link", link(log)}});
    }
    for (const Cause& cause : verdict_.causes) page["causes"].push_back(cause_view(cause));
    for (const Column& column : verdict_.rules.columns) page["columns"].push_back(column_view(column));
    for (const auto& [entry, state] : verdict_.quarantine) {
      page["quarantine"].push_back({{"subject", entry.subject},
                                    {"check", entry.check},
                                    {"environment", entry.environment},
                                    {"reason", entry.reason},
                                    {"until", entry.until},
                                    {"state", state}});
    }
    for (const auto& [heading, items] : headed_lists(verdict_.changes.value_or(Changes{}))) {
      page["changes"].push_back({{"heading", heading}, {"items", items}});
    }
    add_groups(page["groups"]);
    for (const auto& [hardware, workloads] : results_.benchmarks) {
      for (const auto& [workload, ratios] : workloads) {
        Json row = {joined({workload, "on", hardware}, " ")};
        for (const char* ratio : kRatios)
          row.push_back(ratios.contains(ratio) ? Json(std::round(ratios.at(ratio) * 100) / 100) : Json(""));
        page["ratios"].push_back(row);
      }
    }
    return page;
  }

 private:
  std::string link(const fs::path& path) const {
    return path.empty()
               ? ""
               : "./" + link_to(
                            fs::absolute(path).lexically_normal().lexically_relative(out_.lexically_normal()).string());
  }

  static std::string versions(const Environment& environment, const std::set<std::string>& backends) {
    std::vector<std::string> parts;
    for (const auto& [key, name] :
         {std::pair("libtorch", "LibTorch "), std::pair("cuda", "CUDA "), std::pair("cudnn", "cuDNN "),
          std::pair("driver", "driver "), std::pair("gpus", "")}) {
      if (!environment.at(key).empty()) parts.push_back(name + environment.at(key));
    }
    return joined(parts, ", ") + " for " + joined({backends.begin(), backends.end()}, ", ");
  }

  Json cause_view(const Cause& cause) const {
    Json blockers = Json::array();
    for (const Blocker& blocker : cause.blockers) {
      blockers.push_back({{"subject", blocker.row.empty() ? "" : blocker.subject},
                          {"reason", blocker.reason},
                          {"rerun", blocker.rerun},
                          {"log", link(blocker.log)},
                          {"anchor", link_to(blocker.row)}});
    }
    // The first is the example, and the others are folded.
    return {{"title", cause.title},
            {"consequence", cause.consequence},
            {"first", blockers[0]},
            {"others", Json(blockers.begin() + 1, blockers.end())}};
  }

  Json column_view(const Column& column) const {
    Json view = {{"name", column.name},
                 {"needs", column.description() == column.name ? "" : column.description()},
                 {"tallies", Json::array()}};
    for (const auto* rows : {&verdict_.cases, &verdict_.tests}) {
      std::map<std::string, size_t> counts;
      Cell worst{.status = Status::kVerified};
      for (const auto& [name, row] : *rows) {
        if (!row.cells.contains(column.name)) continue;
        const Cell& cell = row.cells.at(column.name);
        ++counts[passes(cell.status) && cell.status != Status::kDoesNotApply ? "passed" : label_of(cell)];
        if (std::tie(cell.blocks, cell.status) > std::tie(worst.blocks, worst.status)) worst = cell;
      }
      std::vector<std::string> parts;
      for (const auto& [label, count] : counts) {
        parts.insert(label == "passed" ? parts.begin() : parts.end(),
                     std::to_string(count) + " " + (label == "does not apply" && count > 1 ? "do not apply" : label));
      }
      view["tallies"].push_back({{"text", parts.empty() ? "not judged" : joined(parts, ", ")},
                                 {"tone", column.required && !parts.empty() ? tone_of(worst) : "quiet"}});
    }
    view["required"] = column.required;
    return view;
  }

  Json check_view(const std::string& check, const CheckRun& run, const std::string& backend) const {
    const bool golden = run.evidence.starts_with("golden");
    Json plots = Json::array();
    for (const Quantity quantity : {Quantity::kLoss, Quantity::kGradNorm, Quantity::kScale}) {
      if (quantity == Quantity::kGradNorm && !golden) continue;
      if (Json drawn = plot(run, quantity); !drawn.is_null()) plots.push_back(std::move(drawn));
    }
    return {{"name", check},
            {"backend", backend},
            {"status", to_string(run.status)},
            {"tone", tone_of({.status = run.status})},
            {"reason", run.reason},
            {"evidence", run.evidence},
            {"symptom", run.reported.failure},
            {"launches", run.fixed.launches},
            {"golden", golden},
            {"parts_at", run.parts_at},
            {"log", link(run.log)},
            {"plots", std::move(plots)}};
  }

  Json history_view(const std::string& name) const {
    Json marks = Json::array();
    std::optional<Status> before;
    for (const EarlierVerdict& earlier : history_) {
      std::optional<Status> worst;
      if (earlier.cases.contains(name)) {
        for (const auto& [column, cell] : earlier.cases.at(name).cells)
          worst = std::max(worst.value_or(cell.status), cell.status);
      }
      const std::string when = one_line(earlier.date + " " + earlier.commit.substr(0, 12));
      const bool is_news = std::exchange(before, worst) != worst || marks.empty();
      marks.push_back({{"is_news", is_news},
                       {"tone", !worst                    ? "quiet"
                                : passes(*worst)          ? "good"
                                : *worst == Status::kOpen ? "excused"
                                                          : "bad"},
                       {"sign", !worst           ? "·"
                                : passes(*worst) ? "✓"
                                                 : "✕"},
                       {"text", printable(when) + ": " + (worst ? to_string(*worst) : "not there")}});
    }
    return marks;
  }

  Json row_view(const std::string& name, const Row& row) const {
    const Subject& subject = results_.subjects.at(name);
    const std::string& url = subject.report.url;
    Json view = {{"name", name},
                 {"anchor", link_to(name)},
                 {"url", url},
                 // Any other scheme, such as javascript:, is shown but not linked.
                 {"linked", url.starts_with("https://") || url.starts_with("http://")},
                 {"symptom", subject.report.symptom},
                 {"cause", subject.report.cause},
                 {"evidence", evidence_in(subject)},
                 {"history", subject.part == Part::kTest ? Json::array() : history_view(name)},
                 {"unfolded", false},
                 {"cells", Json::array()},
                 {"checks", Json::array()}};
    for (const Column& column : verdict_.rules.columns) {
      const auto cell = row.cells.find(column.name);
      if (cell == row.cells.end() || (!column.required && cell->second.status == Status::kNotRun)) continue;
      view["cells"].push_back(
          {{"column", column.name},
           {"status", label_of(cell->second)},
           {"tone", tone_of(cell->second)},
           {"plain", cell->second.status == Status::kVerified},
           {"check", cell->second.check},
           {"reason", row.checks.empty() || !passes(cell->second.status) ? cell->second.reason : ""}});
    }
    for (const std::string& check : row.checks) {
      if (const auto [run, backend] = run_to_show(subject, check); run != nullptr)
        view["checks"].push_back(check_view(check, *run, backend));
    }
    return view;
  }

  // What has failed comes first. The rest is folded by family, so that the page does not grow with the suite.
  void add_groups(Json& groups) const {
    Json failing = Json::array();
    std::map<std::string, Json> families;
    Json tests = Json::array();
    for (const auto* rows : {&verdict_.cases, &verdict_.tests}) {
      for (const auto& [name, row] : *rows) {
        if (row.cells.empty()) continue;
        Json& list = stands_out(row)           ? failing
                     : rows == &verdict_.tests ? tests
                                               : families[name.substr(0, name.find('/'))];
        list.push_back(row_view(name, row));
        if (row.blocks()) list.back()["blocks"] = true;
      }
    }
    const auto add = [&](const std::string& title, const Json& rows, bool unfolded) {
      const auto blocking = std::ranges::count_if(rows, [](const Json& row) { return row.contains("blocks"); });
      if (!rows.empty())
        groups.push_back({{"title", title}, {"rows", rows}, {"blocking", blocking}, {"unfolded", unfolded}});
    };
    for (Json& row : failing) row["unfolded"] = failing.size() <= kUnfolded;
    add("Failing or open", failing, failing.size() <= 5 * kUnfolded);
    for (const auto& [family, rows] : families) add(family, rows, false);
    add("Test programs", tests, false);
  }

  const Verdict& verdict_;
  const Results& results_;
  const std::vector<EarlierVerdict>& history_;
  fs::path out_;
};

}  // namespace

std::string report_html(const Verdict& verdict, const Results& results, const std::vector<EarlierVerdict>& history,
                        const fs::path& out) {
  inja::Environment templates;
  templates.set_html_autoescape(true);
  templates.set_trim_blocks(true);
  templates.set_search_included_templates_in_files(false);
  templates.include_template("blocker", templates.parse(kBlockerTemplate));
  return templates.render(kReportTemplate, Page(verdict, results, history, out).view());
}

}  // namespace ampguard::gate

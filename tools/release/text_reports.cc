// The verdict for a terminal, as Markdown and as JUnit.
#include <iomanip>
#include <pugixml.hpp>
#include <sstream>

#include "tools/release/reports.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

// Past this many, only the cases that block get a row on a terminal, and past that many again none does.
constexpr size_t kMaxRows = 60;
constexpr size_t kMaxExamples = 3;  // of a cause, or of a change

std::string shortened(const std::string& text) {
  const std::string line = one_line(text);
  return line.size() <= 400 ? line : printable(line.substr(0, 400)) + "...";
}

// How a cause is written in a terminal or in Markdown.
struct Style {
  std::function<std::string(const std::string&)> title;
  std::function<std::string(const std::string&)> item;
  std::function<std::string(const std::string&)> command;
};

std::string written_causes(const Verdict& verdict, const Style& style) {
  std::string text;
  for (const Cause& cause : verdict.causes) {
    text += style.title(one_line(cause.title));
    for (size_t index = 0; index < std::min(cause.blockers.size(), kMaxExamples); ++index) {
      const Blocker& blocker = cause.blockers[index];
      text += style.item((blocker.row.empty() ? "" : one_line(blocker.subject) + ": ") + shortened(blocker.reason));
      if (!blocker.rerun.empty()) text += style.command(one_line(blocker.rerun));
    }
    if (cause.blockers.size() > kMaxExamples)
      text += style.item("and " + std::to_string(cause.blockers.size() - kMaxExamples) + " more");
    if (!cause.consequence.empty()) text += style.item(one_line(cause.consequence));
  }
  if (!verdict.quarantine.empty()) text += style.title("in quarantine");
  for (const auto& [entry, state] : verdict.quarantine) {
    text += style.item(shortened(entry.check + " of " + entry.subject +
                                 (entry.environment.empty() ? "" : " on " + entry.environment) + ", until " +
                                 entry.until + " (" + state + "): " + entry.reason));
  }
  for (const auto& [heading, items] : headed_lists(verdict.changes.value_or(Changes{}))) {
    text += style.title(heading + ", against the baseline");
    for (size_t index = 0; index < std::min(items.size(), kMaxRows / 3); ++index)
      text += style.item(one_line(items[index]));
    if (items.size() > kMaxRows / 3)
      text += style.item("and " + std::to_string(items.size() - (kMaxRows / 3)) + " more");
  }
  return text;
}

size_t count_rows(const Verdict& verdict, const std::function<bool(const Cell&)>& wanted) {
  size_t count = 0;
  for (const auto* rows : {&verdict.cases, &verdict.tests}) {
    for (const auto& [name, row] : *rows) {
      count += std::ranges::any_of(verdict.rules.required(),
                                   [&, &cells = row.cells](const std::string& column) {
                                     return cells.contains(column) && wanted(cells.at(column));
                                   })
                   ? 1
                   : 0;
    }
  }
  return count;
}

}  // namespace

std::string label_of(const Cell& cell) { return to_string(cell.status) + (cell.quarantined ? ", in quarantine" : ""); }

std::string evidence_in(const Subject& subject) {
  std::set<std::string> kinds;
  for (const auto& [backend, checks] : subject.runs) {
    for (const auto& [check, runs] : checks)
      kinds.insert(runs.front().evidence.substr(0, runs.front().evidence.find(", because")));
  }
  return joined({kinds.rbegin(), kinds.rend()}, "; ");
}

std::string headline(const Verdict& verdict) {
  const std::vector<std::string> required = verdict.rules.required();
  const size_t tests =
      std::ranges::count_if(verdict.tests, [](const auto& entry) { return !entry.second.cells.empty(); });
  const std::string judged =
      counted(verdict.cases.size(), "case") + (tests > 0 ? " and " + counted(tests, "test program") : "");
  const std::string alone = verdict.cases_alone.empty()
                                ? ""
                                : " On " + joined(verdict.cases_alone, ", ") +
                                      " it covers the cases alone, and no test of the kernels or the library.";
  if (!verdict.passed())
    return counted(verdict.causes.size(), "cause") + "; " + judged + " required on " + joined(required, ", ") + "." +
           alone;

  std::vector<std::string> excused;
  if (const size_t open =
          count_rows(verdict, [](const Cell& cell) { return cell.status == Status::kOpen && !cell.quarantined; })) {
    excused.push_back(std::to_string(open) + " open and allowed");
  }
  if (const size_t failing = count_rows(verdict, &Cell::quarantined))
    excused.push_back(std::to_string(failing) + " failing in quarantine");
  return judged + " judged on " + joined(required, ", ") +
         (excused.empty() ? "" : ", of which " + joined(excused, " and ")) + "." +
         (verdict.rules.backends().back() == "cuda" ? "" : " This verdict says nothing about a GPU.") + alone;
}

std::string terminal_table(const Verdict& verdict) {
  std::map<std::string, Row> rows = verdict.cases;
  if (rows.size() > kMaxRows) std::erase_if(rows, [](const auto& entry) { return !entry.second.blocks(); });
  if (rows.size() > kMaxRows) rows.clear();
  size_t width = 4;
  for (const auto& [name, row] : rows) width = std::max(width, name.size());
  std::ostringstream out;
  const std::vector<std::string> columns = verdict.rules.required();
  const auto line = [&](const std::string& first, const auto& text_for) {
    out << std::left << std::setw(static_cast<int>(width)) << first;
    for (const std::string& column : columns) {
      out << "  " << std::setw(column == columns.back() ? 0 : std::max(14, static_cast<int>(column.size())))
          << text_for(column);
    }
    out << '\n';
  };
  if (!rows.empty()) line("case", one_line);
  for (const auto& entry : rows)
    line(one_line(entry.first), [&](const std::string& column) { return label_of(entry.second.cells.at(column)); });
  out << written_causes(verdict, {.title = [](const std::string& text) { return "\n" + text + "\n"; },
                                  .item = [](const std::string& text) { return "  " + text + "\n"; },
                                  .command = [](const std::string& text) { return "    " + text + "\n"; }});
  out << '\n' << (verdict.passed() ? "PASS: " : "BLOCK: ") << headline(verdict) << '\n';
  return out.str();
}

std::string summary_markdown(const Verdict& verdict, const Results& results) {
  std::ostringstream out;
  out << "# ampguard: " << (verdict.passed() ? "PASS" : "BLOCK") << "\n\n"
      << markdown_text(headline(verdict)) << "\n\n";
  out << "- " << verdict.occasion.date << " UTC, commit " << markdown_text(verdict.occasion.commit) << '\n';
  for (const auto& [environment, backends] : results.environments) {
    out << "- " << joined({backends.begin(), backends.end()}, ", ") << " ran with";
    for (const auto& [key, value] : environment) {
      if (!value.empty()) out << ' ' << key << ' ' << markdown_text(value) << ';';
    }
    out << '\n';
  }
  // A command is indented code, which unlike a fence has no end mark that the text could hold.
  out << written_causes(verdict,
                        {.title = [](const std::string& text) { return "\n## " + markdown_text(text) + "\n\n"; },
                         .item = [](const std::string& text) { return "- " + markdown_text(text) + "\n"; },
                         .command = [](const std::string& text) { return "\n      " + text + "\n\n"; }});

  out << "\n<details><summary>All cases</summary>\n\n| Case";
  for (const Column& column : verdict.rules.columns) out << " | " << markdown_text(column.name);
  out << " | Evidence |\n|" << joined(std::vector<std::string>(verdict.rules.columns.size() + 2, "---"), "|") << "|\n";
  for (const auto& [name, row] : verdict.cases) {
    out << "| " << markdown_text(name);
    for (const Column& column : verdict.rules.columns) {
      const Cell& cell = row.cells.at(column.name);
      const char* bold = cell.blocks ? "**" : "";
      out << " | " << bold << label_of(cell) << bold;
    }
    out << " | " << markdown_text(evidence_in(results.subjects.at(name))) << " |\n";
  }
  out << "\n</details>\n";
  return out.str();
}

std::string junit_xml(const Verdict& verdict) {
  pugi::xml_document document;
  pugi::xml_node root = document.append_child("testsuites");
  root.append_attribute("name") = "ampguard gate";
  pugi::xml_node suite = root.append_child("testsuite");
  suite.append_attribute("name") = "ampguard";
  std::map<std::string, int> counts = {{"tests", 0}, {"errors", 0}, {"failures", 0}, {"skipped", 0}};
  const auto add_test = [&](const std::string& group, const std::string& name) {
    pugi::xml_node test = suite.append_child("testcase");
    test.append_attribute("classname") = group.c_str();
    test.append_attribute("name") = name.c_str();
    ++counts["tests"];
    return test;
  };
  const auto add_outcome = [&](pugi::xml_node test, bool failure, const std::string& message, const std::string& text) {
    ++counts[failure ? "failures" : "skipped"];
    pugi::xml_node outcome = test.append_child(failure ? "failure" : "skipped");
    outcome.append_attribute("message") = message.c_str();
    // GitLab shows only the text.
    outcome.text() = (message + "\n" + text).c_str();
  };

  std::map<std::pair<std::string, std::string>, std::string> reruns;
  for (const Blocker& blocker : verdict.blockers) reruns[{blocker.row, blocker.column}] = blocker.rerun;
  for (const auto* rows : {&verdict.cases, &verdict.tests}) {
    for (const auto& [name, row] : *rows) {
      for (const std::string& column : verdict.rules.required()) {
        if (!row.cells.contains(column)) continue;
        const Cell& cell = row.cells.at(column);
        const pugi::xml_node test = add_test(name, column);
        if (!passes(cell.status))
          add_outcome(test, cell.blocks, label_of(cell) + ": " + cell.reason, reruns[{name, column}]);
      }
    }
  }
  // GitLab keeps only one test of each name.
  std::map<std::string, int> seen;
  for (const Blocker& blocker : verdict.blockers) {
    if (!blocker.row.empty()) continue;
    const int number = ++seen[blocker.subject];
    add_outcome(add_test("gate", blocker.subject + (number > 1 ? " " + std::to_string(number) : "")), true,
                blocker.reason, "");
  }
  for (const auto& [key, count] : counts) suite.append_attribute(key.c_str()) = count;
  std::ostringstream out;
  document.save(out, "  ");
  return out.str();
}

}  // namespace ampguard::gate

// The verdict for a terminal, as Markdown and as JUnit.
#include <iomanip>
#include <pugixml.hpp>
#include <sstream>

#include "tools/release/reports.h"
#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

// Past this many, only the cases that block get a row, so that the table stays short.
constexpr size_t kMaxRows = 60;

bool blocks(const std::map<std::string, Cell>& cells) {
  return std::ranges::any_of(cells, [](const auto& cell) { return cell.second.blocks; });
}

std::string shortened(const std::string& text) {
  const std::string line = one_line(text);
  return line.size() <= 400 ? line : printable(line.substr(0, 400)) + "...";
}

}  // namespace

std::string evidence_in(const CaseResults& results) {
  std::set<std::string> kinds;
  for (const auto& [backend, checks] : results.runs) {
    for (const auto& [check, runs] : checks)
      kinds.insert(runs.front().evidence.substr(0, runs.front().evidence.find(", because")));
  }
  return joined({kinds.rbegin(), kinds.rend()}, "; ");
}

std::string headline(const Verdict& verdict) {
  const std::string backends = joined(verdict.rules.required, ", ");
  const std::string cases = std::to_string(verdict.cells.size()) + (verdict.cells.size() == 1 ? " case" : " cases");
  if (!verdict.passed()) {
    const size_t count = verdict.blockers.size();
    return std::to_string(count) + (count == 1 ? " problem" : " problems") + "; " + cases + " required on " + backends +
           ".";
  }
  const auto open = std::ranges::count_if(verdict.cells, [&](const auto& entry) {
    return std::ranges::any_of(verdict.rules.required, [&](const std::string& backend) {
      return entry.second.at(backend).status == Status::kOpen;
    });
  });
  return cases + " judged on " + backends +
         (open > 0 ? ", of which " + std::to_string(open) + " open and allowed." : ".") +
         (std::ranges::count(verdict.rules.required, "cuda") > 0 ? "" : " This verdict says nothing about a GPU.");
}

std::string terminal_table(const Verdict& verdict) {
  size_t width = 4;
  for (const auto& [name, cells] : verdict.cells) width = std::max(width, name.size());
  std::ostringstream out;
  const auto row = [&](const std::string& first, const auto& text_for) {
    out << std::left << std::setw(static_cast<int>(width)) << first;
    for (const std::string& backend : verdict.rules.required) {
      out << "  " << std::setw(backend == verdict.rules.required.back() ? 0 : 14) << text_for(backend);
    }
    out << '\n';
  };
  row("case", [](const std::string& backend) { return backend; });
  for (const auto& entry : verdict.cells) {
    if (verdict.cells.size() > kMaxRows && !blocks(entry.second)) continue;
    row(one_line(entry.first), [&](const std::string& backend) { return to_string(entry.second.at(backend).status); });
  }
  for (const auto& [heading, items] : headed_lists(verdict.changes.value_or(Changes{}))) {
    out << '\n' << heading << ":\n";
    for (const std::string& item : items) out << "  " << one_line(item) << '\n';
  }
  for (const Blocker& blocker : verdict.blockers) {
    out << '\n' << one_line(blocker.subject) << ": " << shortened(blocker.reason) << '\n';
    if (!blocker.rerun.empty()) out << "  " << blocker.rerun << '\n';
  }
  out << '\n' << (verdict.passed() ? "PASS: " : "BLOCK: ") << headline(verdict) << '\n';
  return out.str();
}

std::string summary_markdown(const Verdict& verdict, const Results& results) {
  std::ostringstream out;
  out << "# ampguard: " << (verdict.passed() ? "PASS" : "BLOCK") << "\n\n" << headline(verdict) << "\n\n";
  for (const Blocker& blocker : verdict.blockers) {
    out << "- **" << markdown_text(blocker.subject) << "**: " << markdown_text(shortened(blocker.reason)) << "\n\n";
    // Indented code, which unlike a fence has no end mark that the text could hold.
    if (!blocker.rerun.empty()) out << "      " << one_line(blocker.rerun) << "\n\n";
  }
  out << "| Case | cpu | emulated | simulated | cuda | Evidence |\n|---|---|---|---|---|---|\n";
  for (const auto& [name, cells] : verdict.cells) {
    out << "| " << markdown_text(name);
    for (const std::string_view backend : kBackends) {
      const Cell& cell = cells.at(std::string(backend));
      const char* bold = cell.blocks ? "**" : "";
      out << " | " << bold << to_string(cell.status) << bold;
    }
    out << " | " << markdown_text(evidence_in(results.cases.at(name))) << " |\n";
  }
  for (const auto& [heading, items] : headed_lists(verdict.changes.value_or(Changes{}))) {
    out << "\n## " << heading << "\n\n";
    for (const std::string& item : items) out << "- " << markdown_text(item) << '\n';
  }
  out << "\n## Environment\n\n- commit " << markdown_text(verdict.commit) << '\n';
  for (const auto& [environment, backends] : results.environments) {
    out << "- " << joined({backends.begin(), backends.end()}, ", ") << " ran with";
    for (const auto& [key, value] : environment) {
      if (!value.empty()) out << ' ' << key << ' ' << markdown_text(value) << ';';
    }
    out << '\n';
  }
  return out.str();
}

std::string junit_xml(const Verdict& verdict) {
  pugi::xml_document document;
  pugi::xml_node root = document.append_child("testsuites");
  root.append_attribute("ampguard_gate") = true;
  pugi::xml_node suite = root.append_child("testsuite");
  suite.append_attribute("name") = "ampguard";
  std::map<std::string, int> counts = {{"tests", 0}, {"failures", 0}, {"skipped", 0}};
  const auto add_test = [&](const std::string& group, const std::string& name) {
    pugi::xml_node test = suite.append_child("testcase");
    test.append_attribute("classname") = group.c_str();
    test.append_attribute("name") = name.c_str();
    ++counts["tests"];
    return test;
  };
  const auto add_outcome = [&](pugi::xml_node test, bool failure, const std::string& message) {
    ++counts[failure ? "failures" : "skipped"];
    pugi::xml_node outcome = test.append_child(failure ? "failure" : "skipped");
    outcome.append_attribute("message") = message.c_str();
    return outcome;
  };

  for (const auto& [name, cells] : verdict.cells) {
    for (const std::string& backend : verdict.rules.required) {
      const Cell& cell = cells.at(backend);
      const pugi::xml_node test = add_test(name, backend);
      if (passes(cell.status)) continue;
      add_outcome(test, cell.blocks, to_string(cell.status) + ": " + cell.reason).text() =
          rerun_command(name, backend, cell, verdict.rules.repeat).c_str();
    }
  }
  for (size_t index = verdict.first_general; index < verdict.blockers.size(); ++index) {
    add_outcome(add_test("gate", verdict.blockers[index].subject), true, verdict.blockers[index].reason);
  }
  for (const auto& [key, count] : counts) suite.append_attribute(key.c_str()) = count;
  std::ostringstream out;
  document.save(out, "  ");
  return out.str();
}

}  // namespace ampguard::gate

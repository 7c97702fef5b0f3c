// Groups blockers by what explains them.
#include <cctype>
#include <tuple>

#include "tools/release/text.h"
#include "tools/release/verdict.h"

namespace ampguard::gate {
namespace {

// Messages that differ only in their numbers are one message.
std::string without_numbers(const std::string& text) {
  std::string rest = text;
  std::erase_if(rest, [](unsigned char byte) { return std::isdigit(byte) != 0; });
  return rest;
}

// The message of the exception that ended a fixed arm or a test, as the harness and GoogleTest word it.
std::string exception_in(const Cell& cell) {
  if (cell.status != Status::kRegressed) return "";
  for (const auto& [before, after] :
       {std::pair("it threw: ", "\n"), std::pair("exception with description \"", "\" thrown")}) {
    const size_t at = cell.reason.find(before);
    if (at == std::string::npos) continue;
    std::string message = cell.reason.substr(at + std::string_view(before).size());
    message = message.substr(0, std::min(message.find(after), message.find('\n')));
    return message.starts_with("on rank ") ? message.substr(message.find(": ") + 2) : message;
  }
  return "";
}

const Cell& cell_of(const Verdict& verdict, const Blocker& blocker) {
  return (verdict.cases.contains(blocker.row) ? verdict.cases : verdict.tests).at(blocker.row).cells.at(blocker.column);
}

// What all of a group have in common, other than their status. Wrong values have only the places where they show.
std::string shared_text(const Cell& cell) {
  const bool says_what_happened = cell.status >= Status::kNotRun && cell.status <= Status::kTimedOut;
  return says_what_happened ? cell.reason : exception_in(cell);
}

std::string rows_and_columns(const Verdict& verdict, const std::vector<Blocker>& blockers, const std::string& status) {
  std::set<std::string> cases;
  std::set<std::string> tests;
  for (const Blocker& blocker : blockers) (verdict.cases.contains(blocker.row) ? cases : tests).insert(blocker.row);
  std::vector<std::string> rows;
  if (!cases.empty()) rows.push_back(cases.size() == 1 ? *cases.begin() : counted(cases.size(), "case"));
  if (!tests.empty()) rows.push_back(tests.size() == 1 ? *tests.begin() : counted(tests.size(), "test program"));
  std::vector<std::string> columns = verdict.rules.required();
  std::erase_if(columns,
                [&](const std::string& name) { return std::ranges::count(blockers, name, &Blocker::column) == 0; });
  return joined(rows, " and ") + ": " + status + " on " + joined(columns, ", ");
}

std::vector<Cause> general_causes(const Verdict& verdict) {
  std::vector<Cause> causes;
  for (const Blocker& blocker : verdict.blockers) {
    if (!blocker.row.empty()) continue;
    auto cause = std::ranges::find_if(causes, [&](const Cause& other) {
      return other.title == blocker.subject && without_numbers(other.detail) == without_numbers(blocker.shared_reason);
    });
    if (cause == causes.end())
      cause = causes.insert(cause, {.title = blocker.subject, .detail = blocker.shared_reason, .blockers = {}});
    cause->blockers.push_back(blocker);
  }
  return causes;
}

}  // namespace

std::vector<Cause> causes_in(const Verdict& verdict) {
  std::vector<Cause> causes = general_causes(verdict);
  const auto root = std::ranges::find_if(
      causes, [](const Cause& cause) { return cause.title == kBuildFailed || cause.title == kRefusedInput; });

  std::map<std::string, std::string> failing_columns;  // by row
  for (const Blocker& blocker : verdict.blockers) failing_columns[blocker.row] += blocker.column + "\n";
  std::map<std::tuple<Status, std::string, std::string>, Cause> groups;
  std::vector<Blocker> left_without_result;
  for (const Blocker& blocker : verdict.blockers) {
    if (blocker.row.empty()) continue;
    const Cell& cell = cell_of(verdict, blocker);
    if (root != causes.end() && cell.status == Status::kMissing) {
      left_without_result.push_back(blocker);
      continue;
    }
    const std::string text = shared_text(cell);
    // Runners' folders often differ only in a number.
    const std::string key = cell.status == Status::kMissing ? text : without_numbers(text);
    Cause& cause = groups[{cell.status, key, text.empty() ? failing_columns.at(blocker.row) : ""}];
    if (cause.blockers.empty()) cause.detail = text;
    cause.blockers.push_back(blocker);
  }
  if (!left_without_result.empty())
    root->consequence = rows_and_columns(verdict, left_without_result, "left with no result") + ".";

  const auto general = std::ssize(causes);
  for (auto& [key, cause] : groups) {
    cause.title = rows_and_columns(verdict, cause.blockers, to_string(std::get<Status>(key)));
    causes.push_back(std::move(cause));
  }
  std::ranges::sort(causes.begin() + general, causes.end(), {}, [](const Cause& cause) {
    return std::tuple(-std::ssize(cause.blockers), cause.title, cause.detail);
  });
  return causes;
}

}  // namespace ampguard::gate

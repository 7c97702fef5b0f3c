#include "harness/listing.h"

#include <algorithm>
#include <regex>

#include "harness/audited.h"
#include "harness/witness.h"

namespace ampguard::harness {
namespace {

std::string as_markdown_address(const std::string& address) {
  constexpr std::string_view kSpecial = "\\ \"()<>`|";
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string escaped;
  for (const char each : address) {
    escaped += kSpecial.find(each) == std::string_view::npos ? std::string{each}
                                                             : std::string{'%', kDigits[each / 16], kDigits[each % 16]};
  }
  return escaped;
}

std::string label_of(const std::string& url) {
  std::smatch parts;
  if (std::regex_search(url, parts, std::regex("^https://github\\.com/[^/]+/([^/]+)/(issues|pull)/([0-9]+)"))) {
    return parts.format("$1 $3");
  }
  TORCH_CHECK(std::regex_search(url, parts, std::regex("^https?://([^/]+)")),
              "its report's url is not an http or https address");
  return parts[1];
}

std::string link_to(const std::string& url) {
  return c10::str("[", as_markdown_text(label_of(url)), "](", as_markdown_address(url), ")");
}

std::string reports_of(const Case& failure) {
  const Check& first = failure.checks.front();
  if (!failure.report.url.empty() || !(first.golden || first.recorded || first.audited))
    return link_to(failure.report.url);
  std::vector<std::string> links;
  for (const Check& check : failure.checks) {
    for (const std::string& url : check.audited ? check.audited->shapes_of : std::vector<std::string>()) {
      if (std::ranges::count(links, link_to(url)) == 0) links.push_back(link_to(url));
    }
  }
  return links.empty() ? "none" : "the shapes of " + c10::Join(", ", links);
}

// The result names each kind of evidence once, with the strongest first.
std::string evidence_in(const Case& failure) {
  std::vector<std::string> kinds;
  for (const char* kind : {"stock", "witnessed", "modelled", "recorded", "golden", "audit"}) {
    for (const Check& check : failure.checks) {
      const std::string reason = reason_for_no_witness(check);
      const std::string evidence = evidence_of(check) + (reason.empty() ? "" : ", because " + reason);
      if (evidence.starts_with(kind) && std::ranges::count(kinds, evidence) == 0) kinds.push_back(evidence);
    }
  }
  return c10::Join("; ", kinds);
}

}  // namespace

std::string as_markdown_text(const std::string& text) {
  return std::regex_replace(std::regex_replace(text, std::regex(R"([\]\[\\`*_<>|&~$])"), R"(\$&)"), std::regex(R"(\s)"),
                            " ");
}

std::string row_in_list(const std::string& name, const Case& failure) {
  const Report& report = failure.report;
  return c10::str("| [`", name.substr(name.find('/') + 1), "`](../../cases/", as_markdown_address(name), ".cc) | ",
                  reports_of(failure), " | ", as_markdown_text(report.symptom), " | ",
                  as_markdown_text(evidence_in(failure)), " |");
}

}  // namespace ampguard::harness

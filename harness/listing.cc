#include "harness/listing.h"

#include <algorithm>
#include <regex>

namespace ampguard::harness {
namespace {

std::string as_markdown_text(const std::string& text) {
  return std::regex_replace(std::regex_replace(text, std::regex(R"([\]\[\\`*_<>|&~$])"), R"(\$&)"), std::regex(R"(\s)"),
                            " ");
}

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

std::string arms_of(const Case& failure) {
  std::vector<std::string> arms;
  if (std::ranges::count(failure.checks, Recipe::kStock, &Check::recipe) > 0) arms.emplace_back("stock");
  for (const Check& check : failure.checks) {
    const auto& version = check.fixed_upstream_in;
    if (check.recipe == Recipe::kStock && version)
      arms[0] = c10::str("stock before ", version->first, ".", version->second);
  }
  if (std::ranges::count(failure.checks, Recipe::kModelled, &Check::recipe) > 0) arms.emplace_back("modelled");
  return c10::Join(", ", arms);
}

}  // namespace

std::string row_in_list(const std::string& name, const Case& failure) {
  const Report& report = failure.report;
  return c10::str("| [`", name.substr(name.find('/') + 1), "`](../cases/", as_markdown_address(name), ".cc) | [",
                  as_markdown_text(label_of(report.url)), "](", as_markdown_address(report.url), ") | ",
                  as_markdown_text(report.symptom), " | ", arms_of(failure), " |");
}

}  // namespace ampguard::harness

// A diagnosis builds its sentences from these pieces.
#pragma once

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <string>
#include <vector>

namespace ampguard::internal {

// The result begins with a space, and is empty if there are no names.
inline std::string sentence_listing(const std::string& lead, std::vector<std::string> names) {
  constexpr size_t kListed = 4;
  if (names.empty()) return "";
  const size_t more = names.size() - std::min(names.size(), kListed);
  names.resize(names.size() - more);
  return c10::str(" ", lead, " ", c10::Join(", ", names), more > 0 ? c10::str(" and ", more, " more.") : ".");
}

inline std::string in_module(const std::string& module) { return module.empty() ? "" : " in module '" + module + "'"; }

}  // namespace ampguard::internal

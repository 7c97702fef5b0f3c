#pragma once

#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string_view>

namespace ampguard::gate {

using Json = nlohmann::json;

// Limits the nesting, because copying or printing a value recurses. An editor's byte order mark is allowed.
inline Json parse_json(std::string_view text) {
  return Json::parse(text, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > 32) throw std::runtime_error("it is nested too deeply");
    return true;
  });
}

}  // namespace ampguard::gate

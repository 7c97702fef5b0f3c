// The little JSON that the library writes, kept here so that its users need no JSON library.
#pragma once

#include <cmath>
#include <iomanip>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

namespace ampguard::internal {

inline std::string json_string(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string quoted = "\"";
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte < 0x20) {
      quoted.append("\\u00").append({kHex[byte >> 4], kHex[byte & 15]});
    } else {
      quoted.append(character == '"' || character == '\\' ? "\\" : "").push_back(character);
    }
  }
  return quoted + "\"";
}

// JSON has no infinity or NaN, so those are strings.
inline std::string json_number(std::optional<double> value) {
  if (!value) return "null";
  if (std::isnan(*value)) return "\"nan\"";
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::setprecision(12) << *value;
  return std::isfinite(*value) ? text.str() : json_string(text.str());
}

}  // namespace ampguard::internal

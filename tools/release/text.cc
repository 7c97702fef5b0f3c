#include "tools/release/text.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

namespace ampguard::gate {

std::string printable(std::string_view text) {
  std::string clean(text);
  if (std::ranges::any_of(clean, [](unsigned char byte) { return byte >= 0x80; })) {
    // The JSON writer replaces whatever is not UTF-8.
    clean = nlohmann::json::parse(nlohmann::json(clean).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
    // Valid UTF-8, but not allowed in XML.
    for (const std::string_view banned : {"\xEF\xBF\xBE", "\xEF\xBF\xBF"}) {
      for (size_t at = 0; (at = clean.find(banned, at)) != std::string::npos;) clean.replace(at, 3, "\xEF\xBF\xBD");
    }
  }
  std::ranges::replace_if(
      clean, [](unsigned char byte) { return (byte < 0x20 || byte == 0x7F) && byte != '\n' && byte != '\t'; }, '?');
  return clean;
}

std::string one_line(std::string_view text) {
  std::string line;
  for (const char character : text) {
    const bool space = character == ' ' || character == '\n' || character == '\t';
    if (!space || (!line.empty() && line.back() != ' ')) line += space ? ' ' : character;
  }
  return line;
}

std::string markdown_text(std::string_view text) {
  std::string escaped;
  for (const char character : one_line(text)) {
    if (std::string_view("\\`*_{}[]()<>#+!|&~$:@").find(character) != std::string_view::npos) escaped += '\\';
    escaped += character;
  }
  return escaped;
}

std::string shell_word(std::string_view text) {
  const auto plain = [](unsigned char byte) {
    return std::isalnum(byte) != 0 ||
           std::string_view("_-./:=").find(static_cast<char>(byte)) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, plain)) return std::string(text);
  std::string quoted = "'";
  for (const char character : text) quoted += character == '\'' ? std::string("'\\''") : std::string(1, character);
  return quoted + "'";
}

std::string link_to(std::string_view path) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string address;
  for (const unsigned char byte : path) {
    const bool plain =
        std::isalnum(byte) != 0 || std::string_view("_-./").find(static_cast<char>(byte)) != std::string_view::npos;
    address +=
        plain ? std::string(1, static_cast<char>(byte)) : std::string{'%', kDigits[byte / 16], kDigits[byte % 16]};
  }
  return address;
}

std::string counted(size_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string joined(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (size_t index = 0; index < parts.size(); ++index) text.append(index > 0 ? separator : "").append(parts[index]);
  return text;
}

}  // namespace ampguard::gate

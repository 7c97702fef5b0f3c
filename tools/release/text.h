// Text from cases and results stays text, wherever it is written.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ampguard::gate {

// Valid UTF-8 with no control characters but newline and tab, so that it is safe in XML and on a terminal.
std::string printable(std::string_view text);

std::string one_line(std::string_view text);
std::string markdown_text(std::string_view text);
std::string shell_word(std::string_view text);
// A relative path as an address.
std::string link_to(std::string_view path);
// "1 case", "2 cases"
std::string counted(size_t count, const std::string& noun);
std::string joined(const std::vector<std::string>& parts, std::string_view separator);

}  // namespace ampguard::gate

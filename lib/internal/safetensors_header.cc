#include "ampguard/internal/safetensors_header.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <stdexcept>

#include "ampguard/internal/json_text.h"

namespace ampguard::internal {
namespace {

using TypeName = std::pair<c10::ScalarType, std::string_view>;
constexpr std::array<TypeName, 11> kTypeNames = {{{c10::kDouble, "F64"},
                                                  {c10::kFloat, "F32"},
                                                  {c10::kHalf, "F16"},
                                                  {c10::kBFloat16, "BF16"},
                                                  {c10::kLong, "I64"},
                                                  {c10::kInt, "I32"},
                                                  {c10::kShort, "I16"},
                                                  {c10::kChar, "I8"},
                                                  {c10::kByte, "U8"},
                                                  {c10::kBool, "BOOL"},
                                                  {c10::kComplexFloat, "C64"}}};

class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : rest_(text) {}

  void expect(std::string_view literal) {
    if (!accept(literal)) throw std::runtime_error("its header is not that of a checkpoint");
  }

  // Calls `item` for each of the items between commas.
  void list(std::string_view open, std::string_view close, const std::function<void()>& item) {
    expect(open);
    if (accept(close)) return;
    do {
      item();
    } while (accept(","));
    expect(close);
  }

  std::string string() {
    expect("\"");
    std::string text;
    while (!accept("\"")) {
      if (accept("\\u00")) {
        text += static_cast<char>(number(16, 2));
        continue;
      }
      accept("\\");
      if (rest_.empty()) expect("\"");
      text += rest_.front();
      rest_.remove_prefix(1);
    }
    return text;
  }

  int64_t number(int base = 10, size_t most_digits = 18) {
    uint64_t value = 0;
    const std::string digits(rest_.substr(0, most_digits));
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
    if (error != std::errc()) throw std::runtime_error("its header has no number where one belongs");
    rest_.remove_prefix(end - digits.data());
    return static_cast<int64_t>(value);
  }

  bool accept(std::string_view literal) {
    if (!rest_.starts_with(literal)) return false;
    rest_.remove_prefix(literal.size());
    return true;
  }

 private:
  std::string_view rest_;
};

TensorEntry parse_entry(HeaderParser& parser) {
  TensorEntry entry{.name = parser.string()};
  parser.expect(R"(:{"dtype":)");
  const auto* type = std::ranges::find(kTypeNames, parser.string(), &TypeName::second);
  if (type == kTypeNames.end()) throw std::runtime_error("'" + entry.name + "' has an unknown type");
  entry.type = type->first;
  parser.list(R"(,"shape":[)", "]", [&] { entry.shape.push_back(parser.number()); });
  parser.expect(R"(,"data_offsets":[)");
  entry.begin = parser.number();
  parser.expect(",");
  entry.end = parser.number();
  parser.expect("]}");
  return entry;
}

}  // namespace

std::string format_header(const SafetensorsHeader& header) {
  std::string text = R"({"__metadata__":{)";
  for (const auto& [key, value] : header.metadata) {
    text += (text.back() == '{' ? "" : ",") + json_string(key) + ":" + json_string(value);
  }
  text += "}";
  for (const TensorEntry& entry : header.tensors) {
    const auto* type = std::ranges::find(kTypeNames, entry.type, &TypeName::first);
    if (type == kTypeNames.end()) {
      throw std::runtime_error("'" + entry.name + "' is " + c10::toString(entry.type) +
                               ", which a checkpoint cannot hold");
    }
    text += "," + json_string(entry.name) + R"(:{"dtype":)" + json_string(type->second) + R"(,"shape":[)";
    for (const int64_t size : entry.shape) text += (text.back() == '[' ? "" : ",") + std::to_string(size);
    text += R"(],"data_offsets":[)" + std::to_string(entry.begin) + "," + std::to_string(entry.end) + "]}";
  }
  text += "}";
  return text.append((8 - (text.size() % 8)) % 8, ' ');
}

SafetensorsHeader parse_header(std::string_view text) {
  SafetensorsHeader header;
  HeaderParser parser(text);
  parser.list(R"({"__metadata__":{)", "}", [&] {
    const std::string key = parser.string();
    parser.expect(":");
    header.metadata[key] = parser.string();
  });
  while (parser.accept(",")) header.tensors.push_back(parse_entry(parser));
  parser.expect("}");
  return header;
}

}  // namespace ampguard::internal

#include "ampguard/checkpoint/internal/safetensors_header.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>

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

using Json = nlohmann::json;

// A name may be any bytes, and JSON has to be UTF-8. Such a name is written with a character for each byte, and marked
// in the metadata. Older files hold the bare bytes, so a header is also parsed with a character for each byte.
constexpr const char* kBytewiseMark = "bytewise:";

std::string characters_of(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xC0 | (byte >> 6));
    text += static_cast<char>(byte >= 0x80 ? byte & 0xBF : byte);
  }
  return text;
}

std::string bytes_of(std::string_view text) {
  std::string bytes;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto lead = static_cast<unsigned char>(text[at]);
    bytes += static_cast<char>(lead >= 0x80 && at + 1 < text.size() ? (lead << 6) | (text[++at] & 0x3F) : lead);
  }
  return bytes;
}

int64_t size_in(const Json& number) {
  if (number.is_number_unsigned() && number.get<int64_t>() >= 0) return number;
  throw std::runtime_error("its header has no size where one belongs");
}

TensorEntry parse_entry(const std::string& name, const Json& json) {
  const auto* type = std::ranges::find(kTypeNames, json.at("dtype").get<std::string>(), &TypeName::second);
  if (type == kTypeNames.end()) throw std::runtime_error("'" + name + "' has an unknown type");
  const Json& offsets = json.at("data_offsets");
  TensorEntry entry{.name = name, .type = type->first, .begin = size_in(offsets.at(0)), .end = size_in(offsets.at(1))};
  for (const Json& size : json.at("shape")) entry.shape.push_back(size_in(size));
  return entry;
}

}  // namespace

std::string format_header(const SafetensorsHeader& header) {
  // Entry by entry, because an object that keeps the order of its keys takes quadratic time to fill.
  std::string text;
  Json metadata = header.metadata;
  std::set<std::string> keys = {"__metadata__"};
  for (const TensorEntry& entry : header.tensors) {
    const bool is_text = Json::accept(bytes_of(Json(characters_of(entry.name)).dump()));
    const std::string key = is_text ? entry.name : characters_of(entry.name);
    if (!is_text) metadata[kBytewiseMark + key] = "";
    if (!keys.insert(key).second) throw std::runtime_error("the name '" + key + "' is taken");
    const auto* type = std::ranges::find(kTypeNames, entry.type, &TypeName::first);
    if (type == kTypeNames.end()) {
      throw std::runtime_error("'" + entry.name + "' is " + c10::toString(entry.type) +
                               ", which a checkpoint cannot hold");
    }
    const nlohmann::ordered_json fields = {
        {"dtype", type->second}, {"shape", entry.shape}, {"data_offsets", {entry.begin, entry.end}}};
    text += "," + Json(key).dump() + ":" + fields.dump();
  }
  text = R"({"__metadata__":)" + metadata.dump() + text + "}";
  return text.append((8 - (text.size() % 8)) % 8, ' ');
}

SafetensorsHeader parse_header(std::string_view text) try {
  SafetensorsHeader header;
  const Json json = Json::parse(characters_of(text));
  header.metadata = json.value("__metadata__", header.metadata);
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
    if (key == "__metadata__") continue;
    header.tensors.push_back(
        parse_entry(bytes_of(header.metadata.contains(kBytewiseMark + key) ? bytes_of(key) : key), value));
  }
  std::ranges::sort(header.tensors, {}, [](const TensorEntry& entry) { return std::pair(entry.begin, entry.end); });
  return header;
} catch (const Json::exception&) {
  throw std::runtime_error("its header is not that of a checkpoint");
}

}  // namespace ampguard::internal

#include "ampguard/io/internal/safetensors_header.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>
#include <tuple>

namespace ampguard::internal {
namespace {

struct Type {
  c10::ScalarType in_libtorch;
  std::string_view name;
  int64_t bits;
};
// LibTorch has no type of 6 bits, so those are read as the bytes that they are packed in.
constexpr auto kTypes = std::to_array<Type>({{c10::ScalarType::Double, "F64", 64},
                                             {c10::ScalarType::Float, "F32", 32},
                                             {c10::ScalarType::Half, "F16", 16},
                                             {c10::ScalarType::BFloat16, "BF16", 16},
                                             {c10::ScalarType::Long, "I64", 64},
                                             {c10::ScalarType::Int, "I32", 32},
                                             {c10::ScalarType::Short, "I16", 16},
                                             {c10::ScalarType::Char, "I8", 8},
                                             {c10::ScalarType::UInt64, "U64", 64},
                                             {c10::ScalarType::UInt32, "U32", 32},
                                             {c10::ScalarType::UInt16, "U16", 16},
                                             {c10::ScalarType::Byte, "U8", 8},
                                             {c10::ScalarType::Bool, "BOOL", 8},
                                             {c10::ScalarType::ComplexFloat, "C64", 64},
                                             {c10::ScalarType::Float8_e5m2, "F8_E5M2", 8},
                                             {c10::ScalarType::Float8_e4m3fn, "F8_E4M3", 8},
                                             {c10::ScalarType::Float8_e5m2fnuz, "F8_E5M2FNUZ", 8},
                                             {c10::ScalarType::Float8_e4m3fnuz, "F8_E4M3FNUZ", 8},
                                             {c10::ScalarType::Float8_e8m0fnu, "F8_E8M0", 8},
                                             {c10::ScalarType::Float4_e2m1fn_x2, "F4", 4},
                                             {c10::ScalarType::Byte, "F6_E2M3", 6},
                                             {c10::ScalarType::Byte, "F6_E3M2", 6}});

// A name may be any bytes, but JSON has to be UTF-8. So a name that is not UTF-8 is read as Latin-1, and marked in the
// metadata. Some version 1 checkpoints hold the bare bytes, and their whole header is read as Latin-1.
constexpr const char* kBytewiseMark = "bytewise:";

std::string latin1_to_utf8(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xC0 | (byte >> 6));
    text += static_cast<char>(byte >= 0x80 ? byte & 0xBF : byte);
  }
  return text;
}

std::string utf8_to_latin1(std::string_view text) {
  std::string bytes;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto lead = static_cast<unsigned char>(text[at]);
    bytes += static_cast<char>(lead >= 0x80 && at + 1 < text.size() ? (lead << 6) | (text[++at] & 0x3F) : lead);
  }
  return bytes;
}

int64_t size_in(const nlohmann::json& number) {
  if (number.is_number_unsigned() && number.get<int64_t>() >= 0) return number;
  throw std::runtime_error("its header has no size where one belongs");
}

TensorEntry parse_entry(const std::string& name, const nlohmann::json& json) {
  const std::string type_name = json.at("dtype");
  const auto* type = std::ranges::find(kTypes, type_name, &Type::name);
  if (type == kTypes.end()) throw std::runtime_error("'" + name + "' has the unknown type " + type_name);
  const auto [begin, end] = json.at("data_offsets").get<std::pair<nlohmann::json, nlohmann::json>>();
  TensorEntry entry{.name = name, .type = type->in_libtorch, .begin = size_in(begin), .end = size_in(end)};
  int64_t bits = type->bits;
  bool overflowed = false;
  for (const nlohmann::json& size : json.at("shape").get_ref<const nlohmann::json::array_t&>())
    overflowed = __builtin_mul_overflow(bits, entry.shape.emplace_back(size_in(size)), &bits) || overflowed;
  if (overflowed || bits % 8 != 0 || bits / 8 != entry.end - entry.begin || json.at("data_offsets").size() != 2)
    throw std::runtime_error("it is corrupt: the shape and the place of '" + name + "' disagree");
  if (type->bits == 4 && entry.shape.back() % 2 == 0) {
    entry.shape.back() /= 2;
  } else if (type->bits < 8) {
    entry.shape = {bits / 8};
  }
  return entry;
}

// The format forbids a repeated name, but the parser would keep the last. Deep nesting is refused too, before any copy.
void refuse_repeated_names(const std::string& text) {
  constexpr int kDeepest = 64;
  std::set<std::string> names;
  std::ignore =
      nlohmann::json::parse(text, [&](int depth, nlohmann::json::parse_event_t event, const nlohmann::json& parsed) {
        if (depth > kDeepest) throw std::runtime_error("its header is nested more than 64 deep");
        if (depth != 1 || event != nlohmann::json::parse_event_t::key) return true;
        if (!names.insert(parsed).second) throw std::runtime_error("it has " + parsed.dump() + " twice");
        return false;  // Keeping the entries would make the parse take quadratic time.
      });
}

}  // namespace

bool is_utf8(const std::string& name) try {
  std::ignore = nlohmann::json(name).dump();
  return true;
} catch (const nlohmann::json::type_error&) {
  return false;
}

std::string format_header(const SafetensorsHeader& header) {
  // The text is built entry by entry, because an object that keeps its keys in order takes quadratic time to fill.
  std::string text;
  nlohmann::json metadata = header.metadata;
  std::set<std::string> keys = {"__metadata__"};
  for (const TensorEntry& entry : header.tensors) {
    const bool is_text = is_utf8(entry.name);
    const std::string key = is_text ? entry.name : latin1_to_utf8(entry.name);
    if (!is_text) metadata[kBytewiseMark + key] = "";
    if (!keys.insert(key).second) throw std::runtime_error("the name '" + key + "' is taken");
    const auto* type = std::ranges::find(kTypes, entry.type, &Type::in_libtorch);
    if (type == kTypes.end() || (type->bits < 8 && entry.shape.empty())) {
      throw std::runtime_error("'" + entry.name + "' is " + c10::toString(entry.type) +
                               ", which a checkpoint cannot hold");
    }
    std::vector<int64_t> shape = entry.shape;
    if (type->bits == 4) shape.back() *= 2;
    const nlohmann::ordered_json fields = {
        {"dtype", type->name}, {"shape", shape}, {"data_offsets", {entry.begin, entry.end}}};
    text += "," + nlohmann::json(key).dump() + ":" + fields.dump();
  }
  text = R"({"__metadata__":)" + metadata.dump() + text + "}";
  return text.append((8 - (text.size() % 8)) % 8, ' ');
}

SafetensorsHeader parse_header(std::string_view text) try {
  SafetensorsHeader header;
  const bool has_bare_bytes = text.starts_with(R"({"__metadata__":{"ampguard":)") && !nlohmann::json::accept(text);
  const std::string characters = has_bare_bytes ? latin1_to_utf8(text) : std::string(text);
  refuse_repeated_names(characters);
  const nlohmann::json json = nlohmann::json::parse(characters);
  const nlohmann::json metadata = json.value("__metadata__", nlohmann::json());
  for (const auto& [key, value] : metadata.items())
    header.metadata[key] = value.is_string() ? value.get<std::string>() : value.dump();
  for (const auto& [key, value] : json.get_ref<const nlohmann::json::object_t&>()) {
    if (key == "__metadata__") continue;
    const bool bytewise = has_bare_bytes || header.metadata.contains(kBytewiseMark + key);
    header.tensors.push_back(parse_entry(bytewise ? utf8_to_latin1(key) : key, value));
  }
  std::ranges::sort(header.tensors, {}, [](const TensorEntry& entry) { return std::pair(entry.begin, entry.end); });
  return header;
} catch (const nlohmann::json::exception& error) {
  throw std::runtime_error(std::string("its header is not that of a safetensors file: ") + error.what());
}

}  // namespace ampguard::internal

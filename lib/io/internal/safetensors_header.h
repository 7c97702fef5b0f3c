// These functions format and parse the JSON header of a safetensors file.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace ampguard::internal {

// The shape is LibTorch's. For elements of under a byte, it differs from the shape in the file.
struct TensorEntry {
  std::string name;
  c10::ScalarType type = c10::kByte;
  std::vector<int64_t> shape = {};
  int64_t begin = 0;  // The offsets count bytes from the end of the header.
  int64_t end = 0;
};

struct SafetensorsHeader {
  std::map<std::string, std::string> metadata;
  std::vector<TensorEntry> tensors;
};

// The text is padded to a multiple of 8 bytes. Throws for a type that the format does not have.
std::string format_header(const SafetensorsHeader& header);

// The tensors come in the order of their data. Throws std::runtime_error on anything that is not such a header.
SafetensorsHeader parse_header(std::string_view text);

bool is_utf8(const std::string& name);

}  // namespace ampguard::internal

// A safetensors file: eight bytes of length, the header, and the tensors' bytes. Errors are std::runtime_error.
#pragma once

#include <filesystem>
#include <fstream>
#include <functional>

#include "ampguard/base/types.h"
#include "ampguard/checkpoint/internal/safetensors_header.h"

namespace ampguard::internal {

inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

void refuse_unless(bool condition, const std::string& cause);
// Turns what `work` throws into a CheckpointError that says "cannot <verb> <path>".
void naming_the_file(const char* verb, const std::filesystem::path& path, const std::function<void()>& work);

class SafetensorsReader {
 public:
  // Reads the header, and checks that its tensors fill the rest of the file exactly.
  explicit SafetensorsReader(const std::filesystem::path& path);

  const SafetensorsHeader& header() const { return header_; }
  const std::string& header_text() const { return text_; }
  int64_t data_bytes() const { return data_bytes_; }
  // Once. They come in the order of their data.
  NamedTensors tensors();

 private:
  void read(void* into, size_t bytes);

  std::ifstream file_;
  std::string text_;
  SafetensorsHeader header_;
  int64_t data_bytes_ = 0;
};

struct SafetensorsWriter {
  explicit SafetensorsWriter(const NamedTensors& tensors);
  // Atomically.
  void write(const std::filesystem::path& path) const;

  SafetensorsHeader header;
  Tensors data;  // dense and on the CPU, in the header's order
};

}  // namespace ampguard::internal

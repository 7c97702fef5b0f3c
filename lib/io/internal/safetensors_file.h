// A safetensors file: eight bytes of length, the header, and the tensors' bytes. Errors are std::runtime_error.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "ampguard/core/types.h"
#include "ampguard/io/internal/safetensors_header.h"

namespace ampguard::internal {

inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

void refuse_unless(bool condition, const std::string& cause);
// Turns what `work` throws into a CheckpointError that says "cannot <verb> <path>".
void naming_the_file(const char* verb, const std::filesystem::path& path, const std::function<void()>& work);

using VisitBytes = std::function<void(const void* data, size_t bytes)>;

// An open file, whose data can be read for as long as a copy of this or a tensor from it lives.
class SafetensorsReader {
 public:
  // Reads the header, and checks that its tensors fill the rest of the file exactly.
  explicit SafetensorsReader(const std::filesystem::path& path);

  const SafetensorsHeader& header() const { return header_; }
  const std::string& header_text() const { return text_; }
  int64_t data_bytes() const { return data_bytes_; }
  // Deferred, and in the order of their data. Fetching one throws if the file has been written since it was opened.
  NamedTensors tensors() const;
  void for_each_block(const VisitBytes& visit) const;

 private:
  class File;

  std::shared_ptr<const File> file_;
  std::string text_;
  SafetensorsHeader header_;
  int64_t data_start_ = 0;
  int64_t data_bytes_ = 0;
};

// It holds no copy of the tensors, which may be on any device or deferred.
class SafetensorsWriter {
 public:
  explicit SafetensorsWriter(const NamedTensors& tensors);

  // What comes before the data: the header's length, and then the header.
  std::string start() const;
  // The data. It fetches each deferred tensor once, in the order of widest_first().
  void for_each_block(const VisitBytes& visit) const;
  // Atomically.
  void write(const std::filesystem::path& path) const;

  SafetensorsHeader header;

 private:
  Tensors tensors_;
};

// The order of a file's data, which leaves every tensor aligned for readers that map it.
NamedTensors widest_first(const NamedTensors& tensors);

}  // namespace ampguard::internal

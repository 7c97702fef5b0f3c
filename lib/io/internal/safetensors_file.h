// A safetensors file is eight bytes of length, a JSON header, and the tensors' bytes. Call its reader and writer inside
// naming_the_file(), because their errors give only the cause.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "ampguard/core/types.h"
#include "ampguard/io/internal/safetensors_header.h"

namespace ampguard::internal {

inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format itself sets this limit.

// Turns what `work` throws into a CheckpointError that says "cannot <verb> <path>".
void naming_the_file(const char* verb, const std::filesystem::path& path, const std::function<void()>& work);

using VisitBytes = std::function<void(const void* data, size_t bytes)>;

// A reader holds the file open for as long as the reader, a copy of it or one of its tensors lives.
class SafetensorsReader {
 public:
  // Reads the header, and checks that its tensors fill the rest of the file exactly.
  explicit SafetensorsReader(const std::filesystem::path& path);

  const SafetensorsHeader& header() const { return header_; }
  const std::string& header_text() const { return text_; }
  int64_t data_bytes() const { return data_bytes_; }
  // Returns deferred tensors in the file's order. Fetching one throws if the file has been written since it was opened.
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

// A writer holds no copy of the tensors, which may be on any device or deferred.
class SafetensorsWriter {
 public:
  explicit SafetensorsWriter(const NamedTensors& tensors);

  // Returns what comes before the data: the header's length, and then the header.
  std::string start() const;
  // Visits the data, and fetches each deferred tensor once, in the order of widest_first().
  void for_each_block(const VisitBytes& visit) const;
  // Writes the whole file through an AtomicFile.
  void write(const std::filesystem::path& path) const;

  SafetensorsHeader header;

 private:
  Tensors tensors_;
};

// Sorts tensors into the order of a file's data, which leaves each one aligned for readers that map the file.
NamedTensors widest_first(const NamedTensors& tensors);

// An OpenCheckpoint is a checkpoint file whose checksum has been verified, and whose tensors are still on the disk.
struct OpenCheckpoint {
  NamedTensors tensors;  // The tensors are deferred.
  uint64_t checksum = 0;
};

// Throws CheckpointError. The definition stands beside write_checkpoint().
OpenCheckpoint open_checkpoint(const std::filesystem::path& path);

}  // namespace ampguard::internal

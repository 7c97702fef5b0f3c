// A file that replaces an older one whole, or not at all, as a careful editor saves: through symbolic links, with the
// older file's mode and owner, and beside other writers, of whom the last wins.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace ampguard::internal {

// Errors are thrown as std::system_error.
class AtomicFile {
 public:
  // First removes what earlier writers of this file left when they were killed.
  explicit AtomicFile(const std::filesystem::path& path);
  // Without commit(), the older file stays.
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(const void* data, size_t bytes) const;
  // The next write goes over the first bytes.
  void rewind() const;
  void commit() const;

 private:
  std::filesystem::path path_;
  std::string partial_;
  int descriptor_ = -1;
};

}  // namespace ampguard::internal

// A file that replaces an older one whole, or not at all.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace ampguard::internal {

// Errors are thrown as std::system_error.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  // Without commit(), the older file stays.
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(const void* data, size_t bytes) const;
  // Also removes the partial files of earlier processes that were killed while writing this one.
  void commit();

 private:
  std::filesystem::path path_;
  std::string partial_;
  int descriptor_ = -1;
};

}  // namespace ampguard::internal

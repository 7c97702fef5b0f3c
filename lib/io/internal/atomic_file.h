// An AtomicFile replaces an older file whole or not at all. It follows symbolic links and keeps the older file's mode
// and owner. If several writers run at once, the last one wins.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace ampguard::internal {

// Errors are thrown as std::system_error.
class AtomicFile {
 public:
  // The constructor first removes the partial files that killed writers of this file have left.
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

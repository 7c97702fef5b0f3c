#include "ampguard/checkpoint/internal/atomic_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

namespace ampguard::internal {
namespace {

constexpr const char* kPartialMark = ".ampguard-partial-";

void check_call(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

}  // namespace

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)),
      partial_(path_.string() + kPartialMark + std::to_string(std::random_device()())),
      descriptor_(open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  check_call(descriptor_ >= 0);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  unlink(partial_.c_str());
}

void AtomicFile::write(const void* data, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t written = ::write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    check_call(written >= 0 || errno == EINTR);
    if (written > 0) done += written;
  }
}

void AtomicFile::commit() {
  // The data has to be on the disk before the name points to it.
  check_call(fsync(descriptor_) == 0);
  check_call(close(std::exchange(descriptor_, -1)) == 0);
  check_call(rename(partial_.c_str(), path_.c_str()) == 0);

  // The file is in place, so nothing below is worth an error.
  const std::filesystem::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  if (const int entries = open(folder.c_str(), O_RDONLY | O_CLOEXEC); entries >= 0) {
    fsync(entries);
    close(entries);
  }
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (entry.path().filename().string().starts_with(path_.filename().string() + kPartialMark))
      unlink(entry.path().c_str());
  }
}

}  // namespace ampguard::internal

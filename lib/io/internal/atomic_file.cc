#include "ampguard/io/internal/atomic_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>
#include <tuple>

namespace ampguard::internal {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPartialMark = ".ampguard-partial-";

void check_errno(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

// Unlike fs::canonical(), this also follows a link whose target does not exist yet.
fs::path follow_symlinks(fs::path path) {
  constexpr int kMostLinks = 40;
  for (int links = 0; fs::is_symlink(path); ++links) {
    if (links == kMostLinks) throw std::system_error(ELOOP, std::generic_category());
    path = path.parent_path() / fs::read_symlink(path);
  }
  return fs::absolute(path);
}

// A writer holds a lock on its partial file, which ends with its process.
void remove_unless_locked(const fs::path& partial) {
  const int descriptor = open(partial.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (descriptor < 0) return;
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) unlink(partial.c_str());
  close(descriptor);
}

}  // namespace

AtomicFile::AtomicFile(const fs::path& path) : path_(follow_symlinks(path)) {
  struct stat older = {};
  const bool replaces = stat(path_.c_str(), &older) == 0;
  if (replaces && !S_ISREG(older.st_mode)) throw std::runtime_error("it is not a regular file");
  // The name is cut short, so that the mark fits beside one that is as long as the file system allows.
  const std::string stem = path_.filename().string().substr(0, 200) + kPartialMark;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(path_.parent_path(), ignored)) {
    if (entry.path().filename().string().starts_with(stem)) remove_unless_locked(entry.path());
  }
  // Another writer may remove the new file before it is locked.
  for (struct stat mine = {}; mine.st_nlink == 0;) {
    if (descriptor_ >= 0) close(descriptor_);
    partial_ = path_.parent_path() / (stem + std::to_string(std::random_device()()));
    descriptor_ = open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, replaces ? 0600 : 0666);
    check_errno(descriptor_ >= 0);
    flock(descriptor_, LOCK_EX);
    check_errno(fstat(descriptor_, &mine) == 0);
  }
  if (!replaces) return;
  // Only root may give a file away, but its owner may still choose the group. Not every file system has either.
  if (fchown(descriptor_, older.st_uid, older.st_gid) != 0) std::ignore = fchown(descriptor_, -1, older.st_gid);
  fchmod(descriptor_, older.st_mode & ALLPERMS);
}

AtomicFile::~AtomicFile() {
  unlink(partial_.c_str());
  close(descriptor_);
}

void AtomicFile::write(const void* data, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t written = ::write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    check_errno(written >= 0 || errno == EINTR);
    if (written > 0) done += written;
  }
}

void AtomicFile::rewind() const { check_errno(lseek(descriptor_, 0, SEEK_SET) == 0); }

void AtomicFile::commit() const {
  // The data has to be on the disk before the name points to it.
  check_errno(fsync(descriptor_) == 0);
  check_errno(rename(partial_.c_str(), path_.c_str()) == 0);
  // The file is already in place, so a failure to sync its folder is not worth an error.
  if (const int entries = open(path_.parent_path().c_str(), O_RDONLY | O_CLOEXEC); entries >= 0) {
    fsync(entries);
    close(entries);
  }
}

}  // namespace ampguard::internal

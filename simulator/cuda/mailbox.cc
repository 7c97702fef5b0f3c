#include "simulator/cuda/mailbox.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

namespace ampguard::simulator {

namespace fs = std::filesystem;

Mailbox::Mailbox(const std::string& name, int rank, int size)
    : prefix_(::testing::TempDir() + "ampguard-nccl-" + name), rank_(rank), size_(size) {}

std::string Mailbox::path(int64_t round, int from, int to) const {
  return prefix_ + "-" + std::to_string(round) + "-" + std::to_string(from) + "-" + std::to_string(to);
}

void Mailbox::send(int64_t round, const std::string& message) const {
  const std::string mine = path(round, rank_, rank_);
  std::ofstream file;
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.open(mine, std::ios::binary);
  file << message;
  file.close();
  // The finished file is linked into place, so that a peer sees all of it or none.
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) fs::create_hard_link(mine, path(round, rank_, peer));
  }
}

std::optional<std::vector<std::string>> Mailbox::take(int64_t round) const {
  for (int peer = 0; peer < size_; ++peer) {
    if (!fs::exists(path(round, peer, rank_))) return std::nullopt;
  }
  std::vector<std::string> messages;
  for (int peer = 0; peer < size_; ++peer) {
    const std::string file = path(round, peer, rank_);
    std::string& message = messages.emplace_back(fs::file_size(file), '\0');
    std::ifstream(file, std::ios::binary).read(message.data(), std::ssize(message));
    fs::remove(file);
  }
  return messages;
}

}  // namespace ampguard::simulator

// A Mailbox carries bytes between the ranks of one machine, as files. It needs neither MPI nor a thread, and never
// blocks.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ampguard::simulator {

class Mailbox {
 public:
  // `name` is the same on all ranks, and no other job's.
  Mailbox(const std::string& name, int rank, int size);

  // Sends `message` to every rank, this one included.
  void send(int64_t round, const std::string& message) const;
  // Returns each rank's message of that round, once all are there. The messages can be taken only once.
  std::optional<std::vector<std::string>> take(int64_t round) const;

 private:
  std::string path(int64_t round, int from, int to) const;

  std::string prefix_;
  int rank_;
  int size_;
};

}  // namespace ampguard::simulator

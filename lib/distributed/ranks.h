// Ranks is the group of processes that train one model together. docs/library/ranks.md is the manual.
//
//   std::shared_ptr<ampguard::Ranks> ranks = ampguard::join_ranks({.device = torch::kCUDA});
//   model->to(ranks->device());
//   ampguard::Trainer trainer(*model, optimizer, loss, {.precision = torch::kHalf, .ranks = ranks});
//
// Start the program with mpiexec or srun --mpi=pmi2; started alone, it is one rank. join_ranks() is in a library of its
// own, //lib:mpi or ampguard::mpi, so a program that does not call it needs neither MPI nor NCCL.
#pragma once

#include <memory>
#include <stdexcept>

#include "ampguard/distributed/collectives.h"

namespace ampguard {

namespace internal {
class ControlPlane;
class Coordinator;
}  // namespace internal

// RankError says that another rank failed, left, or disagrees with this one. Every remaining rank gets an error.
class RankError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Ranks {
 public:
  // This constructor is for an engine of your own. `host` takes CPU tensors and `data` takes those on `device`. A call
  // on one must never match a call on the other.
  Ranks(std::unique_ptr<Collectives> host, std::unique_ptr<Collectives> data, at::Device device);
  // The destructor tells the other ranks, so that none waits for this one. The process waits for their answer at exit.
  ~Ranks();
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;

  int rank() const { return data_->rank(); }
  int size() const { return data_->size(); }
  at::Device device() const { return device_; }

  // These collectives take tensors on device().
  Collectives& collectives() const { return *data_; }
  void barrier();
  void set_timeout(Seconds timeout);

  // This seeds LibTorch's default generators from `seed` and this rank's number, so that each rank's draws differ.
  // A Trainer's loss function draws its own numbers on each rank even without this.
  void seed_each_rank(uint64_t seed) const;

  internal::ControlPlane& control_plane() const { return *control_plane_; }
  internal::Coordinator& coordinator() const { return *coordinator_; }

 private:
  std::unique_ptr<internal::ControlPlane> control_plane_;
  std::unique_ptr<Collectives> data_;
  at::Device device_;
  std::unique_ptr<internal::Coordinator> coordinator_;
};

enum class Engine {
  kAutomatic,  // The engine is NCCL if each rank has a GPU of its own, and otherwise MPI.
  kMpi,        // CUDA tensors go through host memory.
  kNccl,
};

struct JoinOptions {
  // kCUDA with no index deals a machine's GPUs out to its ranks in turn. The GPU becomes the thread's current one.
  at::Device device = at::kCPU;
  // A rank waits this long for the others before it ends them all. The time has to cover the writing of a checkpoint.
  Seconds timeout = std::chrono::minutes(10);
  Engine engine = Engine::kAutomatic;
  // Processes that give the same number train together, numbered from 0 in the launcher's order.
  int group = 0;
};

// Every process of the job has to call join_ranks(). Unless the program has started MPI, it does, and ends it at exit.
// A program that calls MPI_Finalize() itself leaves the ranks with that call.
std::shared_ptr<Ranks> join_ranks(const JoinOptions& options = {});

}  // namespace ampguard

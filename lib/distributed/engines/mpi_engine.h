// This header offers collectives on MPI, and what else joining ranks needs from MPI. No other file includes mpi.h.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "ampguard/distributed/collectives.h"

namespace ampguard::internal {

// The engine spans the processes that give the same `group`, and has a communicator of its own. All processes have to
// call this function.
std::unique_ptr<Collectives> make_mpi_engine(int group, Seconds timeout);

// The result is this process's index among the job's processes on this machine. All processes have to call this
// function, which throws if MPI cannot see the others.
int rank_on_this_machine(Seconds timeout);

// `hook` runs if the program calls MPI_Finalize() itself. The collectives that the hook starts are completed.
void before_mpi_ends(std::function<void()> hook);

// A thread that waits for something else calls this, because a peer may be stuck until this process calls into MPI.
void keep_mpi_moving();

// This function prints `why`, and has the launcher end every process of the job.
[[noreturn]] void end_mpi_job(const std::string& why);

}  // namespace ampguard::internal

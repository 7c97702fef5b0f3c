// Collectives on MPI, and what else joining ranks needs from it. No other file includes mpi.h.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "ampguard/distributed/collectives.h"

namespace ampguard::internal {

// Over the processes that give the same `group`, on a communicator of its own. All processes have to call it.
std::unique_ptr<Collectives> make_mpi_engine(int group, Seconds timeout);

// Among the job's processes on this machine. All processes have to call it. Throws if MPI cannot see the others.
int rank_on_this_machine(Seconds timeout);

// Has `farewell` called if the program calls MPI_Finalize() itself. The collectives that it starts are completed.
void before_mpi_ends(std::function<void()> farewell);

// For a thread that waits for something else. A peer may need this process to call into MPI before it can go on.
void keep_mpi_moving();

// Prints `why`, and has the launcher end every process of the job.
[[noreturn]] void end_mpi_job(const std::string& why);

}  // namespace ampguard::internal

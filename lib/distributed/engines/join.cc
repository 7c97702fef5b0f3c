#include <torch/cuda.h>

#include <set>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/device_access.h"
#include "ampguard/distributed/engines/mpi_engine.h"
#include "ampguard/distributed/engines/nccl_engine.h"
#include "ampguard/distributed/internal/control_plane.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard {
namespace {

at::Device take_device(at::Device wanted, int rank_on_machine) {
  at::Device device = internal::resolve_device(wanted);
  if (device.is_cpu()) return device;
  if (!wanted.has_index())
    device.set_index(static_cast<at::DeviceIndex>(rank_on_machine % torch::cuda::device_count()));
  internal::set_current_device(device);
  return device;
}

// All ranks get the same answer, or all of them throw.
bool agree_on_nccl(internal::ControlPlane& control_plane, Engine engine, at::Device device, const std::string& gpu) {
  struct Request {
    Engine engine;
    at::DeviceType device;
  };
  for (int rank = 0;
       const Request& theirs : control_plane.exchange(internal::SyncPoint::kBarrier, Request{engine, device.type()})) {
    if (theirs.engine != engine || theirs.device != device.type()) {
      throw RankError(c10::str("ampguard: rank ", rank, " asked for another engine or kind of device than rank ",
                               control_plane.host().rank()));
    }
    ++rank;
  }
  const std::vector<std::string> gpus = control_plane.all_gather_text(gpu);
  const bool one_each = device.is_cuda() && std::set(gpus.begin(), gpus.end()).size() == gpus.size();
  TORCH_CHECK_VALUE(one_each || engine != Engine::kNccl, "ampguard: NCCL needs a GPU for each rank, and these ranks ",
                    device.is_cuda() ? "share one" : "are on the CPU", "; use Engine::kAutomatic or Engine::kMpi");
  return one_each && engine != Engine::kMpi;
}

}  // namespace

std::shared_ptr<Ranks> join_ranks(const JoinOptions& options) {
  AMPGUARD_CHECK_OPTION(options.timeout.count() > 0, "timeout", options.timeout.count(), "above 0 seconds");
  internal::check_at_least("group", options.group, 0);
  // Every process makes the same calls to MPI first, whatever its group will go on to use.
  const int rank_on_machine = internal::rank_on_this_machine(options.timeout);
  std::unique_ptr<Collectives> data = internal::make_mpi_engine(options.group, options.timeout);
  auto control_plane =
      std::make_unique<internal::ControlPlane>(internal::make_mpi_engine(options.group, options.timeout));

  at::Device device = at::kCPU;
  std::string gpu;
  control_plane->run_on_all(internal::SyncPoint::kBarrier, [&] {
    device = take_device(options.device, rank_on_machine);
    if (device.is_cuda()) gpu = internal::identity_of_gpu(device);
  });
  if (agree_on_nccl(*control_plane, options.engine, device, gpu)) {
    data = internal::make_nccl_engine(control_plane->host(), device, options.timeout);
  }
  auto ranks = std::make_shared<Ranks>(control_plane->give_up_host(), std::move(data), device);
  internal::before_mpi_ends([weak = std::weak_ptr(ranks)] {
    if (const auto alive = weak.lock())
      alive->control_plane().leave("ampguard: the ranks were used after MPI_Finalize()");
  });
  return ranks;
}

}  // namespace ampguard

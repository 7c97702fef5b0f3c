#include "ampguard/distributed/engines/nccl_engine.h"

#ifdef AMPGUARD_WITH_CUDA

#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <cuda_runtime_api.h>
#include <nccl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <thread>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/distributed/engines/mpi_engine.h"
#include "ampguard/distributed/engines/watchdog.h"
#include "ampguard/distributed/internal/control_plane.h"

namespace ampguard::internal {
namespace {

void check_nccl(ncclResult_t result, const char* call) {
  if (result == ncclSuccess) return;
  end_mpi_job(c10::str("NCCL failed in ", call, ": ", ncclGetErrorString(result), ". ", ncclGetLastError(nullptr)));
}

ncclDataType_t summed_type(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return ncclFloat32;
  return tensor.scalar_type() == at::kDouble ? ncclFloat64 : ncclInt64;
}

bool has_ended(const c10::Event& event) {
  const c10::DeviceGuard on_device(at::Device(at::kCUDA, event.device_index()));
  return event.query();
}

// Collectives run on a stream of their own, so that they overlap the backward pass that goes on in the caller's.
class NcclEngine final : public Collectives {
 public:
  NcclEngine(Collectives& host, at::Device device, Seconds timeout)
      : rank_(host.rank()),
        size_(host.size()),
        stream_(high_priority_stream(device)),
        watchdog_(timeout, end_mpi_job, [this] { check_network(); }) {
    const auto watched = watchdog_.watch("NCCL's start");
    const c10::DeviceGuard on_device(device);
    ncclUniqueId id = {};
    if (rank_ == 0) check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
    host.broadcast(at::from_blob(&id, {sizeof(id)}, at::kByte), 0).wait();
    ncclComm_t communicator = nullptr;
    check_nccl(ncclCommInitRank(&communicator, size_, id, rank_), "ncclCommInitRank");
    communicator_ = communicator;
  }

  // The communicator is left to the process's exit. ncclCommDestroy and ncclCommAbort both wait for the other ranks,
  // which may be busy or waiting for this one, and an abort can cut off data that a peer has yet to receive.
  ~NcclEngine() override {
    while (unseen_.is_over && !unseen_.is_over()) std::this_thread::yield();
  }
  NcclEngine(const NcclEngine&) = delete;
  NcclEngine& operator=(const NcclEngine&) = delete;

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::string engine() const override { return "NCCL"; }
  void set_timeout(Seconds timeout) override { watchdog_.set_timeout(timeout); }
  void end_job(const std::string& why) override { end_mpi_job(why); }

 private:
  // The watchdog makes this check, because a failed collective never ends and its caller may be stuck inside CUDA.
  void check_network() const {
    if (communicator_ == nullptr) return;
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(communicator_, &state), "ncclCommGetAsyncError");
    if (state == ncclSuccess || state == ncclInProgress) return;
    end_mpi_job(c10::str("NCCL failed: ", ncclGetErrorString(state), ". ", ncclGetLastError(nullptr)));
  }

  ncclResult_t call_nccl(Kind kind, const at::Tensor& output, const at::Tensor& input, int root) const {
    void* to = output.data_ptr();
    const void* from = input.const_data_ptr();
    auto* const stream = static_cast<cudaStream_t>(cuda_handle_of(stream_));
    switch (kind) {
      case Kind::kAllReduce:
        return ncclAllReduce(from, to, output.numel(), summed_type(input), ncclSum, communicator_, stream);
      case Kind::kReduceScatter:
        return ncclReduceScatter(from, to, output.numel(), summed_type(input), ncclSum, communicator_, stream);
      case Kind::kAllGather:
        return ncclAllGather(from, to, input.nbytes(), ncclUint8, communicator_, stream);
      default:
        return ncclBroadcast(from, to, input.nbytes(), ncclUint8, root, communicator_, stream);
    }
  }

  Pending start(Kind kind, const at::Tensor& output, const at::Tensor& input, int root) override {
    const at::Device device = stream_.device();
    TORCH_CHECK_VALUE(input.device() == device, "ampguard: NCCL's ", name_of(kind), " takes tensors on ", device,
                      ", but was given one on ", input.device());
    // The timing starts before the wait does, because any call into CUDA may block behind a kernel that never ends.
    std::shared_ptr<void> watched = watchdog_.watch(name_of(kind));
    const c10::DeviceGuard on_device(device);
    c10::Event ready(at::kCUDA);
    ready.record(current_stream(device));
    ready.block(stream_);
    check_nccl(call_nccl(kind, output, input, root), name_of(kind));
    auto done = std::make_shared<c10::Event>(at::kCUDA);
    done->record(stream_);
    // The tensors are held until the end is seen, so no stream can be handed their memory too early.
    const std::array tensors = {output, input};
    return Pending([this, done, watched, tensors] { wait_for(*done); },
                   [this, done, kind, tensors] { or_end_job(*this, [&] { leave_to_stream(done, kind, tensors); }); });
  }

  void wait_for(const c10::Event& done) {
    for (bool complete = false; !complete; std::this_thread::yield()) {
      keep_mpi_moving();
      or_end_job(*this, [&] { complete = has_ended(done); });
    }
  }

  void leave_to_stream(const std::shared_ptr<c10::Event>& done, Kind kind, const std::array<at::Tensor, 2>& tensors) {
    // After a failure of the device there is nothing to wait for, and the program has been told.
    const auto is_over = [done] {
      bool over = true;
      error_of([&] { kernels::cuda_backend()->beside_capture([&] { over = has_ended(*done); }); });
      return over;
    };
    // Collectives end in order, so the last stands for those before it.
    unseen_ = {.is_over = is_over, .watched = watchdog_.watch(name_of(kind), is_over)};
    const c10::Stream stream = current_stream(stream_.device());
    done->block(stream);
    for (const at::Tensor& tensor : tensors) record_stream(tensor, stream);
  }

  int rank_;
  int size_;
  c10::Stream stream_;
  std::atomic<ncclComm_t> communicator_ = nullptr;
  Watchdog watchdog_;  // The watchdog is declared after the members that its thread reads.
  struct {
    std::function<bool()> is_over;
    std::shared_ptr<void> watched;
  } unseen_;  // This is the last collective that only a stream has waited for.
};

}  // namespace

std::string identity_of_gpu(at::Device device) {
  std::array<char, 256> host = {};
  std::array<char, 32> bus = {};
  gethostname(host.data(), host.size() - 1);
  const cudaError_t status = cudaDeviceGetPCIBusId(bus.data(), bus.size(), device.index());
  TORCH_CHECK(status == cudaSuccess, "ampguard: cannot identify ", device, ": ", cudaGetErrorString(status));
  return c10::str(host.data(), " ", bus.data());
}

std::unique_ptr<Collectives> make_nccl_engine(Collectives& host, at::Device device, Seconds timeout) {
  return std::make_unique<NcclEngine>(host, device, timeout);
}

}  // namespace ampguard::internal

#else

namespace ampguard::internal {

// These definitions are weak, like those in kernels/cuda/without_cuda.cc.
[[gnu::weak]] std::string identity_of_gpu(at::Device device) {
  TORCH_CHECK(false, "ampguard: cannot join ranks on ", device, ": built without CUDA");
}

[[gnu::weak]] std::unique_ptr<Collectives> make_nccl_engine(Collectives& /*host*/, at::Device device,
                                                            Seconds /*timeout*/) {
  TORCH_CHECK(false, "ampguard: cannot use NCCL on ", device, ": built without CUDA");
}

}  // namespace ampguard::internal

#endif

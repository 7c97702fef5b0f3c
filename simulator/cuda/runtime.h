// The stand-ins for CUDA's and NCCL's headers are built on these functions.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "kernels/apply.h"
#include "kernels/reduce.h"
#include "kernels/step.h"
#include "kernels/unscale.h"
#include "simulator/core/machine.h"

namespace ampguard::simulator {

cudaStream_t handle_of(Stream stream);
Stream stream_of(cudaStream_t handle);

// Throws unless `address` is null, or the start of `bytes` of live memory on `device`. `what` names it.
void check_on_device(const char* what, const void* address, size_t bytes, int device);

// Runs `kernel`, unless the stream or a pointer in `step` is not the current device's.
cudaError_t launch(cudaStream_t stream, const kernels::Step& step, const std::function<void()>& kernel);
cudaError_t launch(cudaStream_t stream, const kernels::Unscale& unscale, const std::function<void()>& kernel);
cudaError_t launch(cudaStream_t stream, const kernels::Apply& apply, const std::function<void()>& kernel);
cudaError_t launch(cudaStream_t stream, const kernels::Reduce& reduce, const std::function<void()>& kernel);

}  // namespace ampguard::simulator

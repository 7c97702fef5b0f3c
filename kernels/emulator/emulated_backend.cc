#include "kernels/emulator/emulator.h"
#include "kernels/gpu/step_kernels.cuh"

namespace ampguard::kernels::emulator {

Backend& backend() {
  static Backend* const backend = new gpu::on_emulator::GpuBackend;
  return *backend;
}

}  // namespace ampguard::kernels::emulator

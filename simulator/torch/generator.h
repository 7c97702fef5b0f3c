// Each device has a random number generator. Its state is a seed and an offset, in the same 16 bytes as CUDA's, but its
// numbers are not CUDA's.
#pragma once

#include <ATen/core/Generator.h>

namespace ampguard::simulator {

const at::Generator& default_generator(int device);
at::Generator new_generator(int device);

// Advances a device's generator, and gives the CPU generator from which one operator draws in its place.
at::Generator draw_from(const at::Generator& generator);

// Returns whether the generator's seed or state was set since the last call. cuDNN's dropout is then seeded again.
bool take_reset_mark(const at::Generator& generator);

}  // namespace ampguard::simulator

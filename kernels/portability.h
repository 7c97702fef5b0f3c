#pragma once

// AMPGUARD_ANYWHERE marks a function that a CPU and a GPU both run.
#ifdef __CUDACC__
#define AMPGUARD_ANYWHERE __host__ __device__ __forceinline__
#else
#define AMPGUARD_ANYWHERE inline __attribute__((always_inline))
#endif

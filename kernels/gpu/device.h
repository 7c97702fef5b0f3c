// The GPU code reaches CUDA, or the emulator, only through this header. Both offer, in `ampguard::kernels::device`:
//
//   AMPGUARD_KERNEL(threads), AMPGUARD_DEVICE      markers for a kernel and for a function that it calls
//   AMPGUARD_ONE_BLOCK_KERNEL(threads)             the first, for a kernel that is launched as one block
//   thread_index(), block_index()
//   sync_block()                                   a barrier that every thread of the block must reach
//   shuffle_down(value, distance)                  within a whole warp
//   atomic_add(total, term)                        of 64-bit integers in global memory
//   shared<T>()                                    the block's one object in shared memory, uninitialised
//   load_packet(from), store_packet(to, packet)    16 aligned bytes in one access
//   launch(name, kernel, blocks, threads, stream, argument)
//   allocate(bytes), release(memory), copy_and_wait(to, from, bytes, stream)
//   capture_on, give_to_capture, beside_capture    as in Backend
#pragma once

#if defined(__CUDACC__) || defined(AMPGUARD_CUDA_LANGUAGE)
#include "kernels/cuda/cuda_device.cuh"
#else
#include "kernels/emulator/emulated_device.h"
#endif

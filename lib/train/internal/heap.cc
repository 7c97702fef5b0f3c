#include "ampguard/train/internal/heap.h"

#include <cstdlib>

namespace ampguard::internal {

void keep_heap_between_steps() {
  // glibc learns only from blocks under 32 MiB. This one is never touched, so it takes no memory.
  constexpr size_t kBytes = size_t{31} << 20;
  // Volatile, or the compiler would drop both calls.
  void* volatile block = std::malloc(kBytes);
  std::free(block);
}

}  // namespace ampguard::internal

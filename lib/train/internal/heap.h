// Keeps the memory of one step's activations in the process for the next step.
#pragma once

namespace ampguard::internal {

// glibc gives its heap back to the system once twice as much is free as the largest block that it has ever unmapped.
// A small model never frees a large one, so each step would fault all of its activations in again. This frees one, as
// any model with a large tensor does. Thresholds that the program has set, and other allocators, are not affected.
void keep_heap_between_steps();

}  // namespace ampguard::internal

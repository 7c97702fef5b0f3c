// LibTorch's modules have no hooks, so the only record of which module is running is the thread's call stack.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ampguard::internal {

struct StackFrame {
  uintptr_t function = 0;
  uintptr_t call_site = 0;

  bool operator==(const StackFrame&) const = default;
};
using CallStack = std::vector<StackFrame>;  // The outermost frame comes first.

CallStack current_call_stack();

// Returns the demangled name of the function that starts at `address`. It is empty if the program has been stripped.
std::string name_of_function(uintptr_t address);

}  // namespace ampguard::internal

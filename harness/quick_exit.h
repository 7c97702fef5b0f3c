// The main() of a case and that of a loop include this header.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace ampguard::harness {

// LibTorch spends a quarter of a short process's time on taking its operators down again. This handler is registered
// after its libraries have loaded and before the program's own globals are made, so those are still destroyed.
[[gnu::constructor(101)]] inline void skip_libtorchs_teardown() {
  on_exit(
      [](int status, void* /*unused*/) {
        std::fflush(nullptr);
        std::_Exit(status);
      },
      nullptr);
}

}  // namespace ampguard::harness

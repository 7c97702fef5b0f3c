// Points the library at one back end for the length of a test.
#pragma once

#include <c10/core/Device.h>

#include "kernels/testing/backends.h"

namespace ampguard::testing {

// Also seeds the generators and asks CUDA for full fp32 and repeatable results.
class BackendScope {
 public:
  explicit BackendScope(BackendName name);
  ~BackendScope();
  BackendScope(const BackendScope&) = delete;
  BackendScope& operator=(const BackendScope&) = delete;
};

// Makes LibTorch throw wherever it would wait for a GPU.
void forbid_cuda_waits(bool forbid);

c10::Device device_of(BackendName name);

class LibraryTest : public OnEachBackend {
 protected:
  static c10::Device device() { return device_of(GetParam()); }

 private:
  BackendScope scope_{GetParam()};
};

}  // namespace ampguard::testing

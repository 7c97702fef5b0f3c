// An RnnWatch counts the calls of cuDNN's RNN operator, on every thread. Only one may be alive at a time.
#pragma once

#include <ATen/record_function.h>

#include <cstdint>
#include <string>

namespace ampguard::testing {

class RnnWatch {
 public:
  RnnWatch();
  ~RnnWatch();
  RnnWatch(const RnnWatch&) = delete;
  RnnWatch& operator=(const RnnWatch&) = delete;

  int64_t repacks() const;
  // The complaint is empty if the operator ran, and each time found the weights already in cuDNN's layout.
  std::string complaint() const;

 private:
  at::CallbackHandle handle_;
};

}  // namespace ampguard::testing

// This header gives the message of an exception as tests compare it and as result records hold it.
#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <string>

namespace ampguard::testing {

// The message leaves out the backtrace that LibTorch's errors carry.
inline std::string message_of(const std::exception& error) {
  const auto* libtorch = dynamic_cast<const c10::Error*>(&error);
  return libtorch != nullptr ? libtorch->what_without_backtrace() : error.what();
}

}  // namespace ampguard::testing

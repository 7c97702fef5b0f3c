// This header adds GoogleTest expectations on tensors and on error messages.
#pragma once

#include <gmock/gmock.h>

#include <exception>
#include <functional>
#include <string>

#include "ampguard/testing/exception_message.h"
#include "ampguard/testing/tensors.h"

// A test writes EXPECT_TENSORS(actual, expected) or EXPECT_TENSORS(actual, expected, {.absolute = 1e-6}).
#define EXPECT_TENSORS(...) EXPECT_EQ(ampguard::testing::difference(__VA_ARGS__), "")

// A test writes EXPECT_ERROR("part of the message", statement).
#define EXPECT_ERROR(part, ...) \
  EXPECT_THAT(ampguard::testing::error_from([&] { __VA_ARGS__; }), ::testing::HasSubstr(part))

namespace ampguard::testing {

inline std::string error_from(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    return message_of(error);
  }
  return "no error";
}

}  // namespace ampguard::testing

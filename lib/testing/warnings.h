#pragma once

#include <c10/util/Exception.h>

#include <string>
#include <vector>

namespace ampguard::testing {

// This object collects this thread's warnings for as long as it lives.
struct Warnings : c10::WarningHandler {
  void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }

  std::vector<std::string> messages;
  c10::WarningUtils::WarningHandlerGuard catching{this};
};

}  // namespace ampguard::testing

// Warns, once for each kind, of a loop that most likely goes wrong. It does not refuse one, because released programs
// may make the same calls on purpose, and it never waits for a device.
#pragma once

#include <deque>
#include <mutex>
#include <set>
#include <string_view>

#include "ampguard/base/internal/host_copy.h"

namespace ampguard::internal {

// A message has to outlive the advisor.
class Advisor {
 public:
  void advise(std::string_view message);
  // From any thread. `condition` is one bool on any device, and a later catch_up() acts on it.
  void advise_if(const at::Tensor& condition, std::string_view message);
  // Looks at the conditions that have reached the host by now.
  void catch_up();

 private:
  struct Pending {
    HostCopy condition;
    std::string_view message;
  };

  std::recursive_mutex autograd_threads_;
  std::deque<Pending> pending_;
  std::set<std::string_view> given_;
};

}  // namespace ampguard::internal

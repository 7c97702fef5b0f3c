// Warns, once for each kind, of a loop that most likely goes wrong. It does not refuse one, because released programs
// may make the same calls on purpose, and it never waits for a device.
#pragma once

#include <c10/core/Event.h>

#include <deque>
#include <mutex>
#include <set>
#include <string_view>

#include "ampguard/base/types.h"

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
    at::Tensor on_host;
    std::optional<c10::Event> arrival;
    std::string_view message;
  };

  std::recursive_mutex autograd_threads_;
  std::deque<Pending> pending_;
  std::set<std::string_view> given_;
};

}  // namespace ampguard::internal

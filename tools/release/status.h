#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ampguard::gate {

inline constexpr std::array<std::string_view, 4> kBackends = {"cpu", "emulated", "simulated", "cuda"};

inline bool is_backend(std::string_view name) { return std::ranges::find(kBackends, name) != kBackends.end(); }

// From best to worst. A case has the status of its worst check, so one that is partly fixed upstream says so.
enum class Status : uint8_t {
  kDoesNotApply,  // on a back end without CUDA tensors, to a bug that takes them
  kVerified,
  kFixedUpstream,
  kOpen,
  kNotRun,
  kMissing,
  kCrashed,
  kTimedOut,
  kNotReproduced,
  kRegressed,
  kFlaky,
};

inline constexpr std::array<std::string_view, 11> kStatusNames = {
    "does not apply", "verified",  "fixed upstream", "open",      "not run", "missing",
    "crashed",        "timed out", "not reproduced", "regressed", "flaky"};

inline std::string to_string(Status status) { return std::string(kStatusNames.at(static_cast<size_t>(status))); }

inline Status parse_status(const std::string& name) {
  const auto* found = std::ranges::find(kStatusNames, name);
  if (found == kStatusNames.end()) throw std::runtime_error("unknown status '" + name + "'");
  return static_cast<Status>(found - kStatusNames.begin());
}

inline bool passes(Status status) { return status <= Status::kFixedUpstream; }

}  // namespace ampguard::gate

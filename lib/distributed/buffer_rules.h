// How a buffer becomes one again after replicas or ranks have each changed their own copy.
//
//   const ampguard::BufferRules rules = {{"running_var", ampguard::BufferRule::kMax}};
//
// A key is a buffer's full name, or the end of it after a dot. Where several fit, the longest holds. A buffer that
// differs between the copies and has no rule is refused.
#pragma once

#include <map>
#include <string>

namespace ampguard {

// Only copies that have had a batch count.
enum class BufferRule {
  kMean,  // weighted by rows or counts; the default for a norm's running statistics
  kSum,   // of the changes, as a counter needs
  kMin,
  kMax,
  kFirst,
  kLocal,  // each keeps its own
};

using BufferRules = std::map<std::string, BufferRule>;

}  // namespace ampguard

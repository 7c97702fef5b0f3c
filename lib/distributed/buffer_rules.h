// A BufferRule says how a buffer's copies are merged after replicas or ranks have each changed their own.
//
//   const ampguard::BufferRules rules = {{"running_var", ampguard::BufferRule::kMax}};
//
// A key is a buffer's full name, or the end of it after a dot. If several keys match, the longest wins. A buffer that
// differs between the copies and has no rule is refused.
#pragma once

#include <map>
#include <string>

namespace ampguard {

// Only copies that have had a batch count.
enum class BufferRule {
  kMean,  // The mean is weighted by rows or counts. It is the default for a norm's running statistics.
  kSum,   // The changes are summed, as a counter needs.
  kMin,
  kMax,
  kFirst,
  kLocal,  // Each replica or rank keeps its own copy.
};

using BufferRules = std::map<std::string, BufferRule>;

}  // namespace ampguard

// Hands out the entries of a saved state, each checked, and notices those that nobody asked for.
#pragma once

#include <string>
#include <unordered_set>
#include <utility>

#include "ampguard/types.h"

namespace ampguard::internal {

class StateReader {
 public:
  // `what` names the state in errors.
  StateReader(const NamedTensors& state, std::string what) : state_(state), what_(std::move(what)) {}

  bool has(const std::string& key) const { return state_.contains(key); }

  at::Tensor any(const std::string& key) {
    TORCH_CHECK_VALUE(has(key), what_, " has no '", key, "'");
    used_.insert(key);
    return state_[key];
  }

  at::Tensor required(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) {
    at::Tensor found = any(key);
    TORCH_CHECK_VALUE(found.sizes() == sizes && found.scalar_type() == type, what_, "'s '", key, "' is ",
                      found.scalar_type(), found.sizes(), ", not ", type, sizes);
    return found;
  }

  at::Tensor optional(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) {
    return has(key) ? required(key, sizes, type) : at::Tensor();
  }

  // All whose keys begin with `prefix`, without it.
  NamedTensors under(const std::string& prefix) {
    NamedTensors found;
    for (const auto& item : state_) {
      if (item.key().starts_with(prefix)) found.insert(item.key().substr(prefix.size()), any(item.key()));
    }
    return found;
  }

  void check_all_used() const {
    for (const auto& item : state_) {
      TORCH_CHECK_VALUE(used_.contains(item.key()), what_, " has '", item.key(), "', which there is no place for here");
    }
  }

 private:
  const NamedTensors& state_;
  std::string what_;
  std::unordered_set<std::string> used_;
};

}  // namespace ampguard::internal

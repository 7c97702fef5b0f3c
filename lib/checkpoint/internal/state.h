// Saved state as named tensors, and the parts that it is made of. docs/formats.md describes the keys.
#pragma once

#include <ATen/ops/scalar_tensor.h>

#include <cmath>
#include <functional>
#include <memory>
#include <unordered_set>

#include "ampguard/base/types.h"

namespace ampguard::internal {

// Whole numbers of at least 0, each under its key.
using Counts = std::vector<std::pair<const char*, int64_t*>>;

class StateWriter {
 public:
  explicit StateWriter(NamedTensors& state, std::string prefix = "") : state_(state), prefix_(std::move(prefix)) {}
  StateWriter in(const std::string& name) const { return StateWriter(state_, prefix_ + name + "/"); }

  void add(const std::string& key, const at::Tensor& value) const { state_.insert(prefix_ + key, value); }
  void add(const std::string& key, double value) const { add(key, at::scalar_tensor(value, at::kDouble)); }
  void add(const NamedTensors& tensors) const {
    for (const auto& item : tensors) add(item.key(), *item);
  }
  // A sum of losses' counts, which is whole unless one of them was not.
  void add_weight(const std::string& key, double weight) const {
    add(key, at::scalar_tensor(weight, weight == std::floor(weight) && weight < 0x1p53 ? at::kLong : at::kDouble));
  }
  void add(const Counts& counts) const {
    for (const auto& [key, count] : counts) add(key, at::scalar_tensor(*count, at::kLong));
  }
  // Under their positions. Undefined ones are passed over.
  void add(const Tensors& tensors) const {
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (tensors[index].defined()) add(std::to_string(index), tensors[index]);
    }
  }

 private:
  NamedTensors& state_;
  std::string prefix_;
};

// Hands out the entries, each checked, and notices those that nobody asked for.
class StateReader {
 public:
  // `what` names the state in errors.
  StateReader(const NamedTensors& state, std::string what) : state_(state), what_(std::move(what)) {}
  StateReader in(const std::string& name) const {
    StateReader inner = *this;
    inner.prefix_ += name + "/";
    return inner;
  }

  bool has(const std::string& key) const { return state_.contains(prefix_ + key); }

  at::Tensor any(const std::string& key) const {
    TORCH_CHECK_VALUE(has(key), what_, " has no '", prefix_, key, "'");
    used_->insert(prefix_ + key);
    return state_[prefix_ + key];
  }

  at::Tensor required(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) const {
    at::Tensor found = any(key);
    TORCH_CHECK_VALUE(found.sizes() == sizes && found.scalar_type() == type, what_, "'s '", prefix_, key, "' is ",
                      found.scalar_type(), found.sizes(), ", not ", type, sizes);
    return found;
  }

  at::Tensor optional(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) const {
    return has(key) ? required(key, sizes, type) : at::Tensor();
  }

  double number(const std::string& key) const { return required(key, {}, at::kDouble).item<double>(); }

  void read(const Counts& counts) const {
    for (const auto& [key, count] : counts) {
      *count = required(key, {}, at::kLong).item<int64_t>();
      TORCH_CHECK_VALUE(*count >= 0, what_, "'s '", prefix_, key, "' is negative");
    }
  }

  // For counts that older files lack, which keep the values that they have.
  void read_if_there(Counts counts) const {
    std::erase_if(counts, [&](const auto& count) { return !has(count.first); });
    read(counts);
  }

  double weight(const std::string& key) const {
    const auto weight = required(key, {}, any(key).scalar_type()).item<double>();
    TORCH_CHECK_VALUE(weight >= 0, what_, "'s '", prefix_, key, "' is negative");
    return weight;
  }

  Tensors numbered() const {
    Tensors tensors;
    while (has(std::to_string(tensors.size()))) tensors.push_back(any(std::to_string(tensors.size())));
    return tensors;
  }

  NamedTensors all() const {
    NamedTensors found;
    for (const auto& item : state_) {
      if (!item.key().starts_with(prefix_)) continue;
      const std::string key = item.key().substr(prefix_.size());
      found.insert(key, any(key));
    }
    return found;
  }

  void check_all_used() const {
    for (const auto& item : state_) {
      TORCH_CHECK_VALUE(used_->contains(item.key()), what_, " has '", item.key(),
                        "', which there is no place for here");
    }
  }

 private:
  const NamedTensors& state_;
  std::string what_;
  std::string prefix_;
  std::shared_ptr<std::unordered_set<std::string>> used_ = std::make_shared<std::unordered_set<std::string>>();
};

// Owns a piece of a run's state. It reads and writes only under its own name, which it does not have to know.
class Part {
 public:
  using Restore = std::function<void()>;

  virtual ~Part() = default;
  virtual void save(const StateWriter& out) = 0;
  // Throws if what was saved does not fit, and changes nothing. A key that an older file lacks gets a default here.
  // The result is called once every part has accepted its own.
  virtual Restore check(const StateReader& in) = 0;
};

}  // namespace ampguard::internal

// What the parts of one load share, between the check of a file and the first change.
#pragma once

#include <functional>
#include <unordered_map>

#include "ampguard/core/load_options.h"
#include "ampguard/core/types.h"

namespace ampguard::internal {

struct LoadContext {
  using Action = std::function<void()>;

  // A restore that runs the user's code, and so may still refuse. All of these run before any other.
  struct Attempt {
    std::function<Action()> prepare_undo;
    Action run;
  };

  LoadOptions allowed = {};
  LoadReport report = {};
  int rank = 0;
  int ranks = 1;
  int ranks_that_saved = 1;
  std::vector<Attempt> attempts = {};
  std::vector<Action> undo = {};             // of what had to be changed in order to check, latest last
  std::vector<Action> last = {};             // restores that build on the others
  std::vector<bool*> incomplete_flags = {};  // set while the other restores run, which only a failing machine can stop

  // How many groups an optimizer had before the load added some.
  std::unordered_map<const void*, size_t> own_groups = {};
  // What the optimizers saved of narrow weights, by identity_of(), for weights that now have another type.
  std::unordered_map<const void*, at::Tensor> masters = {};
};

}  // namespace ampguard::internal

// Saved state as named tensors, and the parts that it is made of. docs/library/formats.md describes the keys.

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <sstream>
#include <unordered_map>

#include "ampguard/core/internal/deferred.h"

namespace ampguard::internal {

// Whole numbers of at least 0, each under its key.
using Counts = std::vector<std::pair<const char*, int64_t*>>;

// A key with a number in it. A stream would write that number as the program's global locale has it.
inline std::string key_of(const std::string& start, size_t number) { return start + std::to_string(number); }

// What differs from rank to rank stands under this prefix, followed by its whole key.
inline std::string prefix_of_rank(int rank) { return key_of(".rank/", rank) + "/"; }

class StateWriter {
 public:
  explicit StateWriter(NamedTensors& state, int rank = 0, std::string prefix = "")
      : state_(state), rank_(rank), prefix_(std::move(prefix)) {}
  StateWriter in(const std::string& name) const { return StateWriter(state_, rank_, prefix_ + name + "/"); }
  // Each rank's own keys go into the file. Of all other keys, rank 0's do.
  StateWriter own() const { return StateWriter(state_, rank_, prefix_of_rank(rank_) + prefix_); }

  void add(const std::string& key, const at::Tensor& value) const { state_.insert(prefix_ + key, value); }
  void add(const std::string& key, double value) const { add(key, at::scalar_tensor(value, at::kDouble)); }
  void add(const NamedTensors& tensors) const {
    for (const auto& item : tensors) add(item.key(), *item);
  }
  void add_text(const std::string& key, const std::string& text) const {
    add(key, at::tensor(std::vector<uint8_t>(text.begin(), text.end()), at::kByte));
  }
  void add_names(const std::string& key, const std::vector<std::string>& names) const {
    std::string text;
    for (const std::string& name : names) text.append(name).push_back('\0');
    add_text(key, text);
  }
  void add_numbers(const std::string& key, const std::vector<double>& numbers) const {
    add(key, at::tensor(numbers, at::kDouble));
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
  int rank_;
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

  // These read what was written through own(): by each rank that saved, and by the one that this rank goes on from.
  std::vector<StateReader> ranks() const {
    std::vector<StateReader> each;
    each.reserve(loading_->ranks_that_saved);
    for (int rank = 0; rank < loading_->ranks_that_saved; ++rank) each.push_back(of_rank(rank));
    return each;
  }
  StateReader own() const { return of_rank(loading_->rank % loading_->ranks_that_saved); }
  bool has_same_ranks() const { return loading_->ranks == loading_->ranks_that_saved; }

  LoadContext& context() const { return *loading_; }
  const LoadOptions& allowed() const { return loading_->allowed; }
  // The name of the part that this belongs to. Words that begin with a dot are the format's own.
  std::string name() const {
    std::string name;
    std::istringstream words(prefix_);
    for (std::string word; std::getline(words, word, '/');) {
      if (!word.starts_with('.')) name += (name.empty() ? "" : "/") + word;
    }
    return name;
  }
  // Reports a difference from what was saved, or refuses it unless `option` allows it.
  void accept_difference(bool LoadOptions::* option, const std::string& how, const std::string& outcome) const {
    const std::array options = {std::pair(&LoadOptions::other_precision, "other_precision"),
                                std::pair(&LoadOptions::other_accumulation, "other_accumulation"),
                                std::pair(&LoadOptions::other_rates, "other_rates"),
                                std::pair(&LoadOptions::other_groups, "other_groups"),
                                std::pair(&LoadOptions::other_parts, "other_parts")};
    for (const auto& [each, its_name] : options) {
      TORCH_CHECK_VALUE(each != option || allowed().*option, how, ". To go on all the same, load it with ", its_name,
                        ".");
    }
    report_change(how + "; " + outcome);
  }
  void report_change(const std::string& change) const { loading_->report.changed.push_back(name() + ": " + change); }

  bool has(const std::string& key) const { return state_.contains(prefix_ + key); }
  bool is_empty() const {
    const auto first = by_key().lower_bound(prefix_);
    return first == by_key().end() || !first->first.starts_with(prefix_);
  }

  // These two and deferred_tensors() leave an entry deferred if it is. They are for what is large, which a restore then
  // copies from the file straight to its place.
  at::Tensor deferred_tensor(const std::string& key) const {
    TORCH_CHECK_VALUE(has(key), what_, " has no '", prefix_, key, "'");
    shared_->used.try_emplace(prefix_ + key);
    return state_[prefix_ + key];
  }
  at::Tensor deferred_tensor(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) const {
    at::Tensor found = deferred_tensor(key);
    TORCH_CHECK_VALUE(found.sizes() == sizes && found.scalar_type() == type, what_, "'s '", prefix_, key, "' is ",
                      found.scalar_type(), found.sizes(), ", not ", type, sizes);
    return found;
  }

  at::Tensor tensor(const std::string& key) const {
    const at::Tensor found = deferred_tensor(key);
    at::Tensor& values = shared_->used[prefix_ + key];
    if (!values.defined()) values = fetched(found);
    return values;
  }

  at::Tensor tensor(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) const {
    deferred_tensor(key, sizes, type);
    return tensor(key);
  }

  at::Tensor optional(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) const {
    return has(key) ? tensor(key, sizes, type) : at::Tensor();
  }

  double number(const std::string& key) const { return tensor(key, {}, at::kDouble).item<double>(); }

  std::string text(const std::string& key) const {
    const at::Tensor bytes = tensor(key, {tensor(key).numel()}, at::kByte).contiguous();
    return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
  }
  std::vector<std::string> names(const std::string& key) const {
    std::vector<std::string> names;
    std::istringstream all(text(key));
    for (std::string name; std::getline(all, name, '\0');) names.push_back(name);
    return names;
  }
  std::vector<double> numbers(const std::string& key) const {
    const at::Tensor values = tensor(key, {tensor(key).numel()}, at::kDouble).contiguous();
    return {values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel()};
  }

  void read(const Counts& counts) const {
    for (const auto& [key, count] : counts) {
      *count = tensor(key, {}, at::kLong).item<int64_t>();
      TORCH_CHECK_VALUE(*count >= 0, what_, "'s '", prefix_, key, "' is negative");
    }
  }

  // For counts that a state may lack, which keep the values that they have.
  void read_if_there(Counts counts) const {
    std::erase_if(counts, [&](const auto& count) { return !has(count.first); });
    read(counts);
  }

  double weight(const std::string& key) const {
    const auto weight = tensor(key, {}, tensor(key).scalar_type()).item<double>();
    TORCH_CHECK_VALUE(weight >= 0, what_, "'s '", prefix_, key, "' is negative");
    return weight;
  }

  Tensors numbered() const {
    Tensors tensors;
    while (has(std::to_string(tensors.size()))) tensors.push_back(tensor(std::to_string(tensors.size())));
    return tensors;
  }

  // In the order in which they were saved.
  NamedTensors deferred_tensors() const {
    std::vector<size_t> places;
    for (auto each = by_key().lower_bound(prefix_); each != by_key().end() && each->first.starts_with(prefix_); ++each)
      places.push_back(each->second);
    std::ranges::sort(places);
    NamedTensors found;
    for (const size_t place : places) {
      const std::string key = state_[place].key().substr(prefix_.size());
      found.insert(key, deferred_tensor(key));
    }
    return found;
  }
  NamedTensors tensors() const {
    NamedTensors found = deferred_tensors();
    for (auto& item : found) *item = tensor(item.key());
    return found;
  }

  void skip(const std::string& key) const { deferred_tensor(key); }
  void skip_all() const { deferred_tensors(); }
  void check_all_used() const {
    for (const auto& item : state_) {
      TORCH_CHECK_VALUE(shared_->used.contains(item.key()) || item.key().starts_with(".rank/"), what_, " has '",
                        item.key(), "', which there is no place for here");
    }
  }

 private:
  struct Shared {
    std::unordered_map<std::string, at::Tensor> used;  // with the values of those that have been read
    std::map<std::string_view, size_t> by_key;
  };

  StateReader of_rank(int rank) const {
    StateReader theirs = *this;
    theirs.prefix_.insert(0, prefix_of_rank(rank));
    return theirs;
  }

  // Each key's place. It is made when first needed, because `state_` may be filled after the reader is made.
  const std::map<std::string_view, size_t>& by_key() const {
    for (size_t place = shared_->by_key.size(); place < state_.size(); ++place)
      shared_->by_key[state_[place].key()] = place;
    return shared_->by_key;
  }

  const NamedTensors& state_;
  std::string what_;
  std::string prefix_;
  std::shared_ptr<LoadContext> loading_ = std::make_shared<LoadContext>();
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

// Owns a piece of a run's state. It reads and writes only under its own name, which it does not have to know.
class Part {
 public:
  using Restore = std::function<void()>;

  virtual ~Part() = default;
  virtual void save(const StateWriter& out) = 0;
  // Throws if what was saved does not fit, and changes nothing.
  // The result is called once every part has accepted its own.
  virtual Restore check(const StateReader& in) = 0;
};

}  // namespace ampguard::internal

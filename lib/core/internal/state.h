// Writing and reading saved state as named tensors. docs/library/formats.md describes the keys.
#pragma once

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include <functional>
#include <memory>
#include <unordered_map>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/core/load_options.h"

namespace ampguard::internal {

// Counts are whole numbers of at least 0, each under its key.
using Counts = std::vector<std::pair<const char*, int64_t*>>;

// key_of() avoids a stream, which would write the number as the program's global locale has it.
inline std::string key_of(const std::string& start, size_t number) { return start + std::to_string(number); }

// State that differs from rank to rank is saved under this prefix, followed by its whole key.
inline std::string prefix_of_rank(int rank) { return key_of(".rank/", rank) + "/"; }

class StateWriter {
 public:
  explicit StateWriter(NamedTensors& state, int rank = 0, std::string prefix = "")
      : state_(state), rank_(rank), prefix_(std::move(prefix)) {}
  StateWriter in(const std::string& name) const { return StateWriter(state_, rank_, prefix_ + name + "/"); }
  // The file gets what each rank writes through own(). Of all other keys, it gets rank 0's.
  StateWriter own() const { return StateWriter(state_, rank_, prefix_of_rank(rank_) + prefix_); }

  void add(const std::string& key, const at::Tensor& value) const { state_.insert(prefix_ + key, value); }
  void add(const std::string& key, double value) const { add(key, at::scalar_tensor(value, at::kDouble)); }
  void add(const NamedTensors& tensors) const;
  void add(const Counts& counts) const;
  // Each tensor's key is its position. Undefined tensors are left out.
  void add(const Tensors& tensors) const;
  void add_text(const std::string& key, const std::string& text) const;
  void add_names(const std::string& key, const std::vector<std::string>& names) const;
  void add_numbers(const std::string& key, const std::vector<double>& numbers) const;
  // A weight is a sum of losses' counts. It is saved as an integer if it is whole.
  void add_weight(const std::string& key, double weight) const;

 private:
  NamedTensors& state_;
  int rank_;
  std::string prefix_;
};

// LoadContext is what the parts of one load share, between the check of a file and the first change.
struct LoadContext {
  using Action = std::function<void()>;

  // An Attempt is a restore that runs the user's code, and so may still refuse. Attempts run before all other restores.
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
  std::vector<Action> undo = {};  // These actions undo what the checks had to change, and the latest stands last.
  std::vector<Action> last = {};  // These restores build on the others, and so run after them.
  // These flags are set while the restores run. They stay set if one throws, which only a failing machine can cause.
  std::vector<bool*> incomplete_flags = {};

  // This map says how many groups each optimizer had before the load added some.
  std::unordered_map<const void*, size_t> own_groups = {};
  // This map holds the optimizers' saved masters, by the identity_of() a weight, for weights whose type has changed.
  std::unordered_map<const void*, at::Tensor> masters = {};
};

// StateReader checks each entry that it hands out, and remembers which entries were asked for.
class StateReader {
 public:
  // `what` names the state in errors.
  StateReader(const NamedTensors& state, std::string what);
  StateReader in(const std::string& name) const { return at_prefix(prefix_ + name + "/"); }

  // ranks() reads what each rank wrote through StateWriter::own(). own() picks the one that this rank goes on from.
  std::vector<StateReader> ranks() const;
  StateReader own() const { return at_prefix(prefix_of_rank(context().rank % context().ranks_that_saved) + prefix_); }
  bool has_same_ranks() const { return context().ranks == context().ranks_that_saved; }

  LoadContext& context() const;
  const LoadOptions& allowed() const { return context().allowed; }
  // name() names the part that is being read. It leaves out the format's own words, which begin with a dot.
  std::string name() const;
  // accept_difference() reports how the program differs from what was saved, or throws unless `option` allows that.
  void accept_difference(bool LoadOptions::* option, const std::string& how, const std::string& outcome) const;
  void report_change(const std::string& change) const { context().report.changed.push_back(name() + ": " + change); }

  bool has(const std::string& key) const { return state_.contains(prefix_ + key); }
  bool is_empty() const;

  // Each read throws if the key is missing, or if the entry lacks the sizes and the type that are given.
  at::Tensor tensor(const std::string& key) const;
  at::Tensor tensor(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) const;
  // optional() returns an undefined tensor for a missing key.
  at::Tensor optional(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) const {
    return has(key) ? tensor(key, sizes, type) : at::Tensor();
  }
  double number(const std::string& key) const { return tensor(key, {}, at::kDouble).item<double>(); }
  double weight(const std::string& key) const;
  std::string text(const std::string& key) const;
  std::vector<std::string> names(const std::string& key) const;
  std::vector<double> numbers(const std::string& key) const;
  void read(const Counts& counts) const;
  // A count that the state lacks keeps its value.
  void read_if_there(Counts counts) const;
  // numbered() reads the keys 0, 1, 2 and so on. tensors() reads all keys, in the order in which they were saved.
  Tensors numbered() const;
  NamedTensors tensors() const;

  // These reads leave a deferred entry unfetched, so that a restore can copy it from the file straight to its place.
  at::Tensor deferred_tensor(const std::string& key) const;
  at::Tensor deferred_tensor(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) const;
  NamedTensors deferred_tensors() const;

  // check_all_used() throws for an entry that was neither read nor skipped.
  void check_all_used() const;
  void skip(const std::string& key) const { deferred_tensor(key); }
  void skip_all() const { deferred_tensors(); }

 private:
  struct Shared;

  StateReader at_prefix(std::string prefix) const;

  const NamedTensors& state_;
  std::string what_;
  std::string prefix_;
  std::shared_ptr<Shared> shared_;
};

// A Part owns some of a run's state. It reads and writes only under its own name, which it does not have to know.
class Part {
 public:
  using Restore = std::function<void()>;

  virtual ~Part() = default;
  virtual void save(const StateWriter& out) = 0;
  // check() changes nothing, and throws if what was saved does not fit. Its result is called after all checks.
  virtual Restore check(const StateReader& in) = 0;
};

}  // namespace ampguard::internal

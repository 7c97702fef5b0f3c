// One arm of a check as it runs: where it runs, the steps it takes and what it observes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ampguard/core/types.h"
#include "ampguard/distributed/ranks.h"
#include "ampguard/optim/step_result.h"
#include "ampguard/train/trainer.h"

namespace ampguard::harness {

using Values = std::vector<double>;

struct StepRecord {
  std::optional<double> loss;
  double scale = 1;
  bool applied = false;
  std::optional<double> grad_norm = std::nullopt;
};

struct Observation {
  NamedTensors values;  // a single value has the empty name
  int64_t step = 0;     // how many steps had been recorded
};

class Run {
 public:
  explicit Run(at::Device device) : device_(device) {}
  // One of several. `on_change` is called after each observation and step.
  Run(std::shared_ptr<Ranks> ranks, std::function<void(const Run&)> on_change);
  // As it was in another process.
  Run(at::Device device, std::map<std::string, Observation> observations, std::vector<StepRecord> steps);

  at::Device device() const { return device_; }
  // Null, and rank 0, unless the check asks for ranks.
  const std::shared_ptr<Ranks>& ranks() const { return ranks_; }
  int rank() const { return ranks_ ? ranks_->rank() : 0; }
  // The first `count` ranks as a job of their own, and null on the others. All of them have to call it.
  std::shared_ptr<Ranks> first_ranks(int count) const;
  // One row of `values`, on this run's device.
  at::Tensor tensor(const Values& values, at::ScalarType type = at::kFloat) const;
  // A place for a file, the same on all ranks and gone after the arm.
  std::string path(const std::string& name) const;
  // `count` devices for replicas: the GPUs in turn, or the CPU each time.
  std::vector<at::Device> devices(int64_t count) const;

  // Takes a copy, for the expectation to judge. Each name can be used once.
  void observe(const std::string& name, const NamedTensors& values);
  void observe(const std::string& name, const at::Tensor& value);
  void observe(const std::string& name, double value);
  // What Expect::unchanged() will compare the observation of that name with.
  void remember(const std::string& name, const NamedTensors& values) { observe(name + kBefore, values); }
  void remember(const std::string& name, const at::Tensor& value) { observe(name + kBefore, value); }
  static constexpr const char* kBefore = ", before";
  bool has_observed(const std::string& name) const { return observations_.contains(name); }

  // Adds to the history that failures and the report show.
  void record(const StepRecord& step);
  void record(const at::Tensor& loss, const StepResult& step);
  // Callbacks that record each of a Trainer's steps, with its window's mean loss. Both on_batch and on_step are set.
  Callbacks recorder();

  const std::vector<StepRecord>& steps() const { return steps_; }
  int64_t steps_applied() const;
  const std::map<std::string, Observation>& observations() const { return observations_; }

 private:
  at::Device device_;
  std::shared_ptr<Ranks> ranks_;
  std::function<void(const Run&)> on_change_;
  std::map<std::string, Observation> observations_;
  std::vector<StepRecord> steps_;
};

}  // namespace ampguard::harness

// The parts of a run that live in the program's own objects: weights, optimizer, scaler, scheduler, and any Stateful.
#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include "ampguard/core/stateful.h"
#include "ampguard/optim/internal/optimizer_adapter.h"
#include "ampguard/optim/weight_average.h"

namespace ampguard::internal {

using ListTensors = std::function<NamedTensors()>;

class WeightsState final : public Part {
 public:
  // `adapter` knows which are sharded, and may be null.
  WeightsState(ListTensors parameters, ListTensors buffers, OptimizerAdapter* adapter)
      : parameters_(std::move(parameters)), buffers_(std::move(buffers)), adapter_(adapter) {}
  static WeightsState of(torch::nn::Module& model, OptimizerAdapter* adapter) {
    return {[&model] { return model.named_parameters(); }, [&model] { return model.named_buffers(); }, adapter};
  }

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  Shards& shards() { return adapter_ != nullptr ? adapter_->shards() : *unsplit_; }

  ListTensors parameters_;
  ListTensors buffers_;
  OptimizerAdapter* adapter_;
  std::shared_ptr<Shards> unsplit_ = std::make_shared<Shards>();
};

// Which parameters are in each group after the first. Checked before the optimizer, to which it may add groups.
class Groups final : public Part {
 public:
  // `known` are the parameters that can be found again by name.
  Groups(OptimizerAdapter& adapter, ListTensors known) : adapter_(adapter), known_(std::move(known)) {}
  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  OptimizerAdapter& adapter_;
  ListTensors known_;
};

class OptimizerState final : public Part {
 public:
  OptimizerState(OptimizerAdapter& adapter, ControlPlane& control_plane)
      : adapter_(adapter), control_plane_(control_plane) {}
  void save(const StateWriter& out) override {
    if (control_plane_.rank() == 0 || adapter_.shards().are_split()) out.add(adapter_.borrowed_state());
  }
  Restore check(const StateReader& in) override { return adapter_.check_state(in); }

 private:
  OptimizerAdapter& adapter_;
  ControlPlane& control_plane_;
};

// This rank's gradients that the optimizer has not stepped on yet, as in the middle of a loop's own accumulation.
class WaitingGradients final : public Part {
 public:
  explicit WaitingGradients(OptimizerAdapter& adapter) : adapter_(adapter) {}
  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  OptimizerAdapter& adapter_;
};

// Checks the weights of an average over `count` terms. The result puts this rank's shards of them, on `device`, into
// one.
std::function<void(WeightAverage&)> check_average(const StateReader& in, int64_t count, const Shards& shards,
                                                  at::Device device);

class ScalerState final : public Part {
 public:
  explicit ScalerState(LossScale& scaler) : scaler_(scaler) {}
  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  LossScale& scaler_;
};

class StatefulState final : public Part {
 public:
  explicit StatefulState(Stateful& object) : object_(object) {}
  void save(const StateWriter& out) override { out.add(object_.state_dict()); }
  Restore check(const StateReader& in) override;

 private:
  Stateful& object_;
};

// The step count, and all the rest of a scheduler that is Stateful. It may be null.
class SchedulerState final : public Part {
 public:
  explicit SchedulerState(torch::optim::LRScheduler* scheduler) : scheduler_(scheduler) {}
  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  std::string kind() const;

  torch::optim::LRScheduler* scheduler_;
};

}  // namespace ampguard::internal

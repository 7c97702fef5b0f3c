// Saves and loads the program's own objects: weights, optimizers, scalers, schedulers, averages and any Stateful.
// Each save_x() and check_x() are the two methods of a Part, and make_part() joins them:
//
//   SharedPart part = make_part(save_scaler, check_scaler, std::ref(loss_scale));
#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include "ampguard/checkpoint/internal/frozen_base.h"
#include "ampguard/core/stateful.h"
#include "ampguard/optim/internal/optimizer_adapter.h"
#include "ampguard/optim/weight_average.h"

namespace ampguard::internal {

using SharedPart = std::shared_ptr<Part>;
using SaveFunction = std::function<void(const StateWriter&)>;
using CheckFunction = std::function<Part::Restore(const StateReader&)>;

// The part calls each function with the `bound` arguments, followed by the writer or the reader.
template <class Save, class Check, class... Bound>
SharedPart make_part(Save save_function, Check check_function, const Bound&... bound) {
  struct FunctionPart final : Part {
    void save(const StateWriter& out) override { on_save(out); }
    Restore check(const StateReader& in) override { return on_check(in); }
    SaveFunction on_save;
    CheckFunction on_check;
  };
  const auto part = std::make_shared<FunctionPart>();
  part->on_save = std::bind_front(std::move(save_function), bound...);
  part->on_check = std::bind_front(std::move(check_function), bound...);
  return part;
}

// `part` has to outlive the result.
inline SharedPart borrowed(Part& part) { return make_part(&Part::save, &Part::check, &part); }

using ListTensors = std::function<NamedTensors()>;

class WeightsState final : public Part {
 public:
  // `adapter` knows which parameters are sharded, and may be null.
  WeightsState(ListTensors parameters, ListTensors buffers, OptimizerAdapter* adapter)
      : parameters_(std::move(parameters)), buffers_(std::move(buffers)), adapter_(adapter) {}

  // A save holds the hashes that `unchanged` gives in place of those parameters. A load takes either.
  void leave_out(std::function<FrozenBase::Hashes()> unchanged) { unchanged_ = std::move(unchanged); }

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  Shards& shards() { return adapter_ != nullptr ? adapter_->shards() : unsharded_; }

  ListTensors parameters_;
  ListTensors buffers_;
  OptimizerAdapter* adapter_;
  std::function<FrozenBase::Hashes()> unchanged_;
  Shards unsharded_;
};

// This part lists the parameters of each group after the first, by the names that `known` gives them. Its check adds
// missing groups to the optimizer, and so has to come before the optimizer's own check.
void save_groups(OptimizerAdapter& adapter, const ListTensors& known, const StateWriter& out);
Part::Restore check_groups(OptimizerAdapter& adapter, const ListTensors& known, const StateReader& in);

// This part holds a rank's gradients that no step has used yet, as in the middle of a loop's own accumulation.
void save_gradients(OptimizerAdapter& adapter, const StateWriter& out);
Part::Restore check_gradients(OptimizerAdapter& adapter, const StateReader& in);

void save_scaler(LossScale& scaler, const StateWriter& out);
Part::Restore check_scaler(LossScale& scaler, const StateReader& in);

// This part holds a scheduler's step count, and its whole state if it is Stateful. `scheduler` may be null.
void save_scheduler(torch::optim::LRScheduler* scheduler, const StateWriter& out);
Part::Restore check_scheduler(torch::optim::LRScheduler* scheduler, const StateReader& in);

Part::Restore check_stateful(Stateful& object, const StateReader& in);

// Checks the saved weights of an average over `count` terms. The result loads this rank's shards of them into a
// WeightAverage, on `device`.
std::function<void(WeightAverage&)> check_average(const StateReader& in, int64_t count, const Shards& shards,
                                                  at::Device device);

}  // namespace ampguard::internal

// The parts of a run that live in objects which the Trainer was given: weights, optimizer, scaler, schedule,
// generators.
#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include "ampguard/base/internal/snapshots.h"
#include "ampguard/checkpoint/internal/state.h"
#include "ampguard/train/internal/setup.h"

namespace ampguard::internal {

class BorrowedPart : public Part {
 public:
  explicit BorrowedPart(Setup& setup) : setup_(setup) {}

 protected:
  Setup& setup() const { return setup_; }

 private:
  Setup& setup_;
};

struct BindingOptions final : BorrowedPart {
  using BorrowedPart::BorrowedPart;
  void save(const StateWriter& out) override {
    for (const auto& [name, value] : setup().binding_options()) out.add(name, value);
  }
  Restore check(const StateReader& in) override {
    for (const auto& [name, value] : setup().binding_options()) {
      TORCH_CHECK_VALUE(in.number(name) == value, "it was saved with the option ", name, " at ", in.number(name),
                        ", and this Trainer has ", value);
    }
    return [] {};
  }
};

// The model's parameters and buffers, or else the parameters that only the optimizer has.
class Weights final : public BorrowedPart {
 public:
  Weights(Setup& setup, bool of_model) : BorrowedPart(setup), of_model_(of_model) {}

  void save(const StateWriter& out) override {
    Shards& shards = setup().stepper->shards();
    for (const auto& item : parameters()) {
      out.add(item.key(), shards.is_hollow(*item) ? setup().whole_to_save(shards.piece_of(*item), *item) : *item);
    }
    out.add(buffers());
  }
  Restore check(const StateReader& in) override {
    for (const auto& item : parameters()) in.required(item.key(), item->sizes(), item->scalar_type());
    // A buffer, such as a cache, may have grown since the model was built.
    for (const auto& item : buffers()) in.required(item.key(), in.any(item.key()).sizes(), item->scalar_type());
    return [this, in] {
      for (const auto& item : parameters()) setup().stepper->shards().load(*item, in.any(item.key()));
      for (const auto& item : buffers()) overwrite_buffer(*item, in.any(item.key()));
    };
  }

 private:
  NamedTensors buffers() const { return of_model_ ? setup().model.named_buffers() : NamedTensors(); }
  NamedTensors parameters() const {
    if (of_model_) return setup().model.named_parameters();
    NamedTensors numbered;
    StateWriter(numbered).add(parameters_outside(setup().model, setup().optimizer));
    return numbered;
  }

  bool of_model_;
};

// LibTorch's optimizers can check a state only by loading it. So this part's Restore may still refuse, with nothing
// changed, and has to be the first.
struct OptimizerState final : BorrowedPart {
  using BorrowedPart::BorrowedPart;
  void save(const StateWriter& out) override { out.add(setup().stepper->state_dict(setup().meetings.rank() == 0)); }
  Restore check(const StateReader& in) override {
    return [this, state = in.all()] { setup().stepper->load_state_dict(state); };
  }
};

struct ScalerState final : BorrowedPart {
  using BorrowedPart::BorrowedPart;
  static Counts counts_of(GradScalerState& state) {
    return {{"clean_streak", &state.clean_streak},
            {"overflow_streak", &state.overflow_streak},
            {"floor_streak", &state.floor_streak}};
  }
  void save(const StateWriter& out) override {
    GradScalerState state = setup().scaler.state();
    out.add("scale", state.scale);
    out.add(counts_of(state));
  }
  Restore check(const StateReader& in) override {
    GradScalerState state{.scale = in.number("scale")};
    in.read(counts_of(state));
    GradScaler(setup().device, setup().scaler.options()).load_state(state);
    return [this, state] {
      setup().scaler.load_state(state);
      overflowed_scale.reset();
    };
  }

  std::optional<double> overflowed_scale;  // if the last step overflowed
};

struct Schedule final : BorrowedPart {
  using BorrowedPart::BorrowedPart;
  void advance(ScheduleBy unit) const {
    if (scheduler() != nullptr && setup().options.schedule_by == unit) scheduler()->step();
  }
  void save(const StateWriter& out) override {
    int64_t steps = scheduler() != nullptr ? step_count_of(*scheduler()) : 0;
    out.add(Counts{{"steps", &steps}});
  }
  Restore check(const StateReader& in) override {
    int64_t steps = 0;
    in.read({{"steps", &steps}});
    return [this, steps] {
      if (scheduler() != nullptr) step_count_of(*scheduler()) = steps;
    };
  }
  torch::optim::LRScheduler* scheduler() const { return setup().options.scheduler; }
};

struct RandomState final : BorrowedPart {
  using BorrowedPart::BorrowedPart;
  void save(const StateWriter& out) override { out.add(loaded.value_or(RandomSnapshot(setup().device)).saved()); }
  Restore check(const StateReader& in) override {
    return [this, saved = RandomSnapshot(setup().device, in.numbered())] { loaded.emplace(saved).restore(); };
  }

  std::optional<RandomSnapshot> loaded;  // from load() until the next batch
};

}  // namespace ampguard::internal

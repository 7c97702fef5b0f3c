// The parts of a run that live in objects which the Trainer was given: weights, optimizer, scaler, schedule.
#pragma once

#include <ATen/ops/tensor.h>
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
      const double saved = name == "give_back_random_numbers" && !in.has(name) ? 1 : in.number(name);
      TORCH_CHECK_VALUE(saved == value, "it was saved with the option ", name, " at ", saved, ", and this Trainer has ",
                        value);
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
    NamedTensors weights = parameters();
    for (auto& item : weights) *item = fit_for(*item, in.required(item.key(), item->sizes(), item->scalar_type()));
    // A buffer, such as a cache, may have grown since the model was built.
    NamedTensors others = buffers();
    for (auto& item : others)
      *item = fit_for(*item, in.required(item.key(), in.any(item.key()).sizes(), item->scalar_type()));
    return [this, weights, others] {
      for (const auto& item : parameters()) setup().stepper->shards().load(*item, weights[item.key()]);
      for (const auto& item : buffers()) overwrite_buffer(*item, others[item.key()]);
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

// Which parameters are frozen, and which modules are in eval mode. Only what has changed since the run began is the
// run's state: the rest is up to the program that loads it.
class Switches final : public BorrowedPart {
 public:
  using BorrowedPart::BorrowedPart;

  void note_the_start() {
    if (!frozen_at_first_) std::tie(frozen_at_first_, modes_at_first_) = std::pair(frozen(), modes_of(setup().model));
  }
  void save(const StateWriter& out) override {
    note_the_start();
    out.add("frozen", changes(frozen_at_first_.value_or(frozen()), frozen()));
    // A callback may have put the whole model in eval mode for a moment.
    if (setup().model.is_training()) out.add("training", changes(modes_at_first_, modes_of(setup().model)));
  }
  Restore check(const StateReader& in) override {
    note_the_start();
    const auto now_frozen = with_changes(frozen_at_first_.value_or(frozen()), frozen(), in, "frozen");
    const auto modes = with_changes(modes_at_first_, modes_of(setup().model), in, "training");
    return [this, now_frozen, modes] {
      for (size_t index = 0; const at::Tensor& parameter : parameters()) {
        const bool wanted = !now_frozen[index++];
        if (parameter.requires_grad() != wanted) parameter.set_requires_grad(wanted);
      }
      if (setup().model.is_training()) set_modes(setup().model, modes);
    };
  }

 private:
  using Flags = std::vector<bool>;
  static constexpr int8_t kUnchanged = -1;

  static at::Tensor changes(const Flags& at_first, const Flags& now) {
    std::vector<int8_t> changed(now.begin(), now.end());
    for (size_t index = 0; index < now.size() && at_first.size() == now.size(); ++index) {
      if (now[index] == at_first[index]) changed[index] = kUnchanged;
    }
    return at::tensor(changed, at::kChar);
  }
  static Flags with_changes(const Flags& at_first, Flags now, const StateReader& in, const char* key) {
    if (!in.has(key) || in.any(key).numel() != std::ssize(now)) return now;
    const auto* changed = in.required(key, {std::ssize(now)}, at::kChar).const_data_ptr<int8_t>();
    if (at_first.size() == now.size()) now = at_first;
    for (size_t index = 0; index < now.size(); ++index) {
      if (changed[index] != kUnchanged) now[index] = changed[index] != 0;
    }
    return now;
  }
  Tensors parameters() const {
    Tensors all = setup().model.parameters();
    for (const at::Tensor& other : parameters_outside(setup().model, setup().optimizer)) all.push_back(other);
    return all;
  }
  Flags frozen() const {
    Flags flags;
    for (const at::Tensor& parameter : parameters()) flags.push_back(!parameter.requires_grad());
    return flags;
  }

  std::optional<Flags> frozen_at_first_;
  Flags modes_at_first_;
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

class Schedule final : public BorrowedPart {
 public:
  using BorrowedPart::BorrowedPart;

  void owe_a_step(ScheduleBy unit) {
    if (scheduler() != nullptr && setup().options.schedule_by == unit) owed_here_ = owed_anywhere_ = true;
  }
  // Collective. If the scheduler throws, the rates are as they were and the step is still owed.
  void settle() {
    if (!owed_anywhere_) return;
    setup().meetings.together(Call::kSchedule, [&] {
      if (!owed_here_) return;
      const OnExit guard = setup().inside("the scheduler");
      auto& groups = setup().optimizer.param_groups();
      std::vector<double> rates(groups.size());
      std::ranges::transform(groups, rates.begin(), [](const auto& group) { return group.options().get_lr(); });
      OnExit on_error([&] {
        for (size_t group = 0; group < rates.size(); ++group) groups[group].options().set_lr(rates[group]);
      });
      scheduler()->step();
      on_error.release();
      owed_here_ = false;
    });
    owed_anywhere_ = false;
  }

  // Only once it is settled.
  void save(const StateWriter& out) override {
    int64_t steps = scheduler() != nullptr ? step_count_of(*scheduler()) : 0;
    out.add(Counts{{"steps", &steps}});
  }
  Restore check(const StateReader& in) override {
    int64_t steps = 0;
    in.read({{"steps", &steps}});
    return [this, steps] {
      if (scheduler() != nullptr) step_count_of(*scheduler()) = steps;
      owed_here_ = owed_anywhere_ = false;
    };
  }

 private:
  torch::optim::LRScheduler* scheduler() const { return setup().options.scheduler; }

  bool owed_here_ = false;
  bool owed_anywhere_ = false;
};

}  // namespace ampguard::internal

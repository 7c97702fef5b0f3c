// The parts of a run that follow from how the Trainer was set up: its options, its schedule, its ranks' own buffers.
#pragma once

#include "ampguard/base/internal/snapshots.h"
#include "ampguard/optim/schedules.h"
#include "ampguard/state/internal/parts.h"
#include "ampguard/train/internal/setup.h"

namespace ampguard::internal {

class BindingOptions final : public Part {
 public:
  explicit BindingOptions(Setup& setup) : setup_(setup) {}

  void save(const StateWriter& out) override {
    for (const Setup::Binding& option : setup_.binding_options()) out.add(option.name, option.value);
  }
  Restore check(const StateReader& in) override {
    for (const auto& [name, value, loosened_by] : setup_.binding_options()) {
      const double saved = name == "give_back_random_numbers" && !in.has(name) ? 1 : in.number(name);
      if (saved == value) continue;
      const std::string how =
          c10::str("it was saved with the option ", name, " at ", saved, ", and this Trainer has ", value);
      TORCH_CHECK_VALUE(loosened_by != nullptr, how);
      in.differs(loosened_by, how, "the latter holds");
    }
    return [] {};
  }

 private:
  Setup& setup_;
};

// Restored after the model, which holds rank 0's.
class LocalBuffers final : public Part {
 public:
  explicit LocalBuffers(Setup& setup) : setup_(setup) {}

  void save(const StateWriter& out) override {
    if (setup_.meetings.size() > 1) out.add(setup_.local_buffers());
  }
  Restore check(const StateReader& in) override {
    const NamedTensors saved = in.all();
    std::vector<std::pair<at::Tensor, at::Tensor>> own;
    for (const auto& item : setup_.local_buffers()) {
      if (saved.contains(item.key())) own.emplace_back(*item, fit_for(*item, saved[item.key()]));
    }
    return [own] {
      for (const auto& [buffer, values] : own) overwrite_buffer(buffer, values);
    };
  }

 private:
  Setup& setup_;
};

// The option `plateau`, which may be null.
class PlateauState final : public Part {
 public:
  explicit PlateauState(ReduceOnPlateau* plateau) : plateau_(plateau) {}

  void save(const StateWriter& out) override {
    if (plateau_ != nullptr) out.add(plateau_->state_dict());
  }
  Restore check(const StateReader& in) override {
    if (plateau_ != nullptr && !in.is_empty()) return StatefulState(*plateau_).check(in);
    if (plateau_ != nullptr)
      in.differs(&LoadOptions::other_rates, "it was saved with no plateau", "this one starts afresh");
    if (!in.all_unread().is_empty())
      in.differs(&LoadOptions::other_rates, "it was saved with a plateau", "that is passed over");
    return [] {};
  }

 private:
  ReduceOnPlateau* plateau_;
};

class Scheduling final : public Part {
 public:
  explicit Scheduling(Setup& setup) : setup_(setup), scheduler_(setup.options.scheduler) {}

  void follow_groups() { setup_.stepper->rates().follow_groups(setup_.optimizer); }
  void owe_a_step(ScheduleBy unit) {
    if (scheduler_ != nullptr && setup_.options.schedule_by == unit) owed_here_ = owed_anywhere_ = true;
  }
  // Collective. If the scheduler throws, the rates are as they were and the step is still owed.
  void settle() {
    if (!owed_anywhere_) return;
    setup_.meetings.together(Call::kSchedule, [&] {
      if (!owed_here_) return;
      const OnExit guard = setup_.inside("the scheduler");
      OnExit on_error([&, rates = setup_.rates()] {
        for (size_t group = 0; group < rates.size(); ++group)
          setup_.optimizer.param_groups()[group].options().set_lr(rates[group]);
      });
      // The Trainer knows that the step is due, also when a load has come between.
      auto* ours = dynamic_cast<Schedule*>(scheduler_);
      ours != nullptr ? ours->advance() : scheduler_->step();
      on_error.release();
      owed_here_ = false;
    });
    owed_anywhere_ = false;
  }

  // Only once it is settled.
  void save(const StateWriter& out) override {
    setup_.meetings.together(Call::kSave, [&] { state_.save(out); });
  }
  Restore check(const StateReader& in) override {
    return [this, restore = state_.check(in)] {
      restore();
      owed_here_ = owed_anywhere_ = false;
    };
  }

 private:
  Setup& setup_;
  torch::optim::LRScheduler* scheduler_;
  SchedulerState state_{scheduler_};
  bool owed_here_ = false;
  bool owed_anywhere_ = false;
};

}  // namespace ampguard::internal

// A run: the one list of its state. Whatever shapes a run is a part here, and is saved and loaded by being listed.
#pragma once

#include <atomic>

#include "ampguard/state/internal/averages.h"
#include "ampguard/state/internal/members.h"
#include "ampguard/state/internal/switches.h"
#include "ampguard/train/internal/borrowed_parts.h"
#include "ampguard/train/internal/peers.h"
#include "ampguard/train/internal/position.h"
#include "ampguard/train/internal/reporter.h"

namespace ampguard::internal {

struct Run : Setup, Part {
  using Setup::Setup;

  NamedParts parts() {
    return {
        {"model", &weights},       {"options", &binding},    {"groups", &groups},     {"optimizer", &optimizer_state},
        {"extra", &other_weights}, {"local", &local},        {"switches", &switches}, {"untold", &untold},
        {"scaler", &scale},        {"scheduler", &schedule}, {"swa", &averages},      {"position", &position},
        {"epoch", &epoch},         {"best", &best_state},    {"window", &window},     {"user", &users_state},
        {"random", &random},       {"plateau", &plateau}};
  }
  // Collective.
  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

  // These throw unless the run can take such a call now.
  void check_ready_for(const char* call) const;
  void check_ready_for_a_load() const;
  bool follows_the_schedule() const { return !averages.sets_the_rates_of(epoch.so_far.epoch); }

  // These three are collective, and are defined in evaluation.cc.
  NamedTensors weights_of(Weights kind);
  void refresh_statistics(const Batches& batches);
  ValidationResult validate(const Batches& batches, const ValidationOptions& how);

  std::unique_ptr<Peers> peers = Peers::of(*this);
  Reporter reporter{options};

  BindingOptions binding{*this};
  Groups groups{*stepper, [this] { return model.named_parameters(); }};
  OptimizerState optimizer_state{*stepper, meetings};
  WeightsState weights = WeightsState::of(model, stepper.get());
  WeightsState other_weights{[this] { return numbered_parameters_outside(); }, [] { return NamedTensors(); },
                             stepper.get()};
  LocalBuffers local{*this};
  ScalerState scale{*loss_scale};
  Scheduling schedule{*this};
  PlateauState plateau{options.plateau};
  Averages averages{model, *stepper, device, options.swa};
  Position position;
  Epoch epoch{device, 0};
  BestSoFar best;
  StatefulState best_state{best};
  OpenWindow window{*this, *peers, scale};
  RandomState random{device};
  Switches switches{model, &optimizer};
  UntoldStep untold;
  Members users_state{options.also_saved, meetings};

  // What a load starts afresh.
  std::optional<double> overflowed_scale;  // if the last step overflowed
  bool best_is_unsaved = false;
  bool load_was_torn = false;

  bool has_checked_scripts = false;
  bool fitting = false;
  std::atomic<bool> stop_requested = false;

 private:
  NamedTensors numbered_parameters_outside() const;
};

}  // namespace ampguard::internal

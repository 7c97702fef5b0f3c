// A run: the one list of its state. Whatever shapes a run is a part here, and is saved and loaded by being listed.
#pragma once

#include "ampguard/train/internal/averages.h"
#include "ampguard/train/internal/borrowed_parts.h"
#include "ampguard/train/internal/peers.h"
#include "ampguard/train/internal/position.h"
#include "ampguard/train/internal/reporter.h"

namespace ampguard::internal {

struct Run : Setup {
  using Setup::Setup;

  // Under their names in a checkpoint, which later releases must still read.
  std::vector<std::pair<const char*, Part*>> parts() {
    return {{"optimizer", &optimizer_state},
            {"options", &binding},
            {"model", &weights},
            {"extra", &other_weights},
            {"switches", &switches},
            {"untold", &untold},
            {"scaler", &scale},
            {"scheduler", &schedule},
            {"swa", &averages},
            {"position", &position},
            {"epoch", &epoch},
            {"window", &window},
            {"random", &random}};
  }
  // Both are collective.
  void save(const std::filesystem::path& path);
  void load(const std::filesystem::path& path);

  // Throws unless the run can take a call of this name now.
  void check_ready_for(const char* call) const;
  void owe_the_schedule(ScheduleBy unit) {
    if (!averages.sets_the_rates_of(epoch.so_far.epoch)) schedule.owe_a_step(unit);
  }

  std::unique_ptr<Peers> peers = Peers::of(*this);
  Reporter reporter{options};

  OptimizerState optimizer_state{*this};
  BindingOptions binding{*this};
  Weights weights{*this, /*of_model=*/true};
  Weights other_weights{*this, /*of_model=*/false};
  ScalerState scale{*this};
  Schedule schedule{*this};
  Averages averages{*this};
  Position position;
  Epoch epoch{device, 0};
  OpenWindow window{*this, *peers};
  RandomState random{device};
  Switches switches{*this};
  UntoldStep untold;
  bool load_was_torn = false;
};

}  // namespace ampguard::internal

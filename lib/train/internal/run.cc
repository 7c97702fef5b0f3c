#include "ampguard/train/internal/run.h"

#include <ATen/ops/randint.h>

#include "ampguard/base/internal/capture.h"
#include "ampguard/ranks/ranks.h"
#include "ampguard/state/internal/rank_state.h"
#include "ampguard/weights/internal/directory.h"

namespace ampguard::internal {
namespace {

std::vector<std::string> buffer_keys(const torch::nn::Module& model) {
  std::vector<std::string> keys = model.named_buffers().keys();
  for (std::string& key : keys) key.insert(0, "model/");
  return keys;
}

}  // namespace

NamedTensors Run::numbered_parameters_outside() const {
  NamedTensors numbered;
  StateWriter(numbered).add(parameters_outside(model, optimizer));
  return numbered;
}

void Run::check_ready_for(const char* call) const {
  refuse_capture(device, "a Trainer's work",
                 "The host decides each batch's fate. Capture a loop of your own, with a GradScaler.");
  TORCH_CHECK(running == nullptr, "ampguard: ", call, "() from ", running, "; call it from on_batch instead");
  TORCH_CHECK(!stepper->step_was_torn() && !load_was_torn, "ampguard: ", call, "() after ",
              load_was_torn ? "load()" : "the optimizer's step()",
              " failed halfway, so that some weights may have changed and others not. "
              "The Trainer goes no further until it has loaded a checkpoint.");
  check_not_swapped(model, call);
}

void Run::check_ready_for_a_load() const {
  TORCH_CHECK(running == nullptr && !fitting,
              "training is under way; call stop(), or throw from the callback, to leave fit() first");
  check_not_swapped(model, "load");
}

void Run::save(const StateWriter& out) {
  check_ready_for("save");
  meetings.meet(Call::kSave);
  schedule.settle();
  peers->compare_weights();
  NamedTensors state;
  save_each(parts(), StateWriter(state));
  add_other_ranks(state, buffer_keys(model), meetings);
  out.add(state);
}

Part::Restore Run::check(const StateReader& in) {
  check_ready_for_a_load();
  const NamedTensors file = in.all_unread();
  TORCH_CHECK_VALUE(!file.contains(".random/0"), "it was saved by a Checkpoint, and has to be loaded by one");
  const NamedTensors state = state_for_rank(file, buffer_keys(model), meetings.rank(), meetings.size());
  const StateReader mine = in.instead(state);
  const Restore restore = check_each(parts(), mine);
  mine.check_all_used();
  in.loading().torn.insert(in.loading().torn.end(), {&load_was_torn, &stepper->step_was_torn()});
  return [this, restore, is_new_rank = meetings.rank() >= ranks_that_saved(file)] {
    restore();
    overflowed_scale.reset();
    best_is_unsaved = false;
    if (!is_new_rank || !options.ranks->has_own_random_stream()) return;
    options.ranks->seed_each_rank(at::randint(std::numeric_limits<int64_t>::max(), {}, at::kLong).item<int64_t>());
    random.go_on_from_here();
  };
}

}  // namespace ampguard::internal

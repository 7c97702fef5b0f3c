#include "ampguard/checkpoint/internal/generators.h"

#include <torch/cuda.h>

#include "ampguard/core/internal/random_state.h"

namespace ampguard::internal {
namespace {

// LibTorch seeds each process at random, and that is no choice of the program's.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it has to be read before main() can change it
const uint64_t kSeedOfThisProcess = seed_of(at::kCPU);

// The model may be moved to a GPU only after the load.
RandomSnapshot snapshot_in(const StateReader& in) {
  const Tensors states = in.numbered();
  return {states.size() > 1 && torch::cuda::is_available() ? at::kCUDA : at::kCPU, states};
}

}  // namespace

void Generators::note_seed() {
  const auto seed = static_cast<int64_t>(seed_of(at::kCPU));
  if (!has_begun_ && (seeds_.empty() || seeds_.back() != seed)) seeds_.push_back(seed);
}

void Generators::begin_training() {
  if (loaded_ && is_new_seed(seed_of(at::kCPU), *loaded_)) seeds_.push_back(static_cast<int64_t>(seed_of(at::kCPU)));
  note_seed();
  has_begun_ = true;
  loaded_.reset();
}

bool Generators::is_new_seed(uint64_t seed, const RandomSnapshot& saved) const {
  return seed != kSeedOfThisProcess && seed != saved.cpu_seed() &&
         std::ranges::count(seeds_, static_cast<int64_t>(seed)) == 0;
}

void Generators::restore_loaded_state() {
  if (loaded_ && !is_new_seed(seed_of(at::kCPU), *loaded_)) loaded_->restore();
  begin_training();
}

void Generators::save(const StateWriter& out, at::Device device) {
  note_seed();
  has_begun_ = true;
  const StateWriter own = out.own();
  own.add(RandomSnapshot(device).saved());
  own.add("seeds", at::tensor(seeds_, at::kLong));
  if (loaded_ && !loaded_->is_now() && !is_new_seed(seed_of(at::kCPU), *loaded_))
    own.in("loaded").add(loaded_->saved());
}

Part::Restore Generators::check(const StateReader& in) {
  const StateReader own = in.own();
  const RandomSnapshot saved = snapshot_in(own);
  Generators mine = *this;
  mine.note_seed();
  mine.has_begun_ = true;
  mine.loaded_.reset();
  Generators next = mine;
  if (remembers_loads_) next.loaded_ = own.has("loaded/0") ? snapshot_in(own.in("loaded")) : saved;
  if (own.has("seeds")) {
    const at::Tensor seeds = own.tensor("seeds", {own.tensor("seeds").numel()}, at::kLong).contiguous();
    next.seeds_.assign(seeds.const_data_ptr<int64_t>(), seeds.const_data_ptr<int64_t>() + seeds.numel());
    TORCH_CHECK_VALUE(!next.seeds_.empty(), "it has no seed");
  }
  if (own.has("seeds") && next.is_new_seed(mine.seeds_.back(), saved)) {
    in.context().report.changed.push_back(
        c10::str("random: this program has the seed ", static_cast<uint64_t>(mine.seeds_.back()),
                 ", which the saved run did not begin with; the generators stay as they are"));
    return [this, mine] { *this = mine; };
  }
  return [this, saved, next] {
    saved.restore();
    *this = next;
  };
}

}  // namespace ampguard::internal

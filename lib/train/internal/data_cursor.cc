#include "ampguard/train/internal/data_cursor.h"

#include <ATen/ops/stack.h>

#include "ampguard/core/internal/random_state.h"

namespace ampguard::internal {
namespace {

constexpr const char* kRestartHint = " To give up the rest of that epoch's data, call restart_epoch().";

// A source calls a visitor for each batch, so an exception is the only way to leave it early.
// NOLINTNEXTLINE(bugprone-std-exception-baseclass): so that no handler in the source takes it for an error
struct BreakIteration {};

int64_t order_of(const Batches& batches) {
  enum Kind : uint8_t { kReplayed = 1, kStateful, kSeekable };
  if (batches.seek()) return batches.order() != 0 ? batches.order() : int64_t{kSeekable};
  return batches.place() != nullptr ? kStateful : kReplayed;
}

bool is_same_place(const NamedTensors& a, const NamedTensors& b) {
  return a.keys() == b.keys() && std::ranges::equal(a.values(), b.values(), &at::Tensor::equal);
}

}  // namespace

DataCursor::Sample::Sample(const Batch& batch, bool with_values) : rows(rows_of(batch)) {
  constexpr int64_t kValuesOfARow = 32;
  for (const at::Tensor& tensor : with_values ? batch : Batch()) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized() ||
        tensor.is_meta() || tensor.numel() == 0)
      continue;
    const at::Tensor table =
        (tensor.is_complex() ? at::real(tensor) : tensor).detach().reshape({tensor.dim() > 0 ? tensor.size(0) : 1, -1});
    // The stride is odd so that the sample does not keep to one column of an image.
    const at::Tensor some = table.slice(1, 0, std::nullopt, (table.size(1) / kValuesOfARow) | 1);
    values.emplace_back(some.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous));
  }
}

DataCursor::RowSummary DataCursor::Sample::summary() const {
  RowSummary summary{.rows = rows};
  for (size_t index = 0; index < values.size(); ++index) {
    const at::Tensor& table = values[index].wait();
    for (int64_t row = 0; row < table.size(0); ++row) {
      const uint64_t crc =
          crc64(index, table.const_data_ptr<double>() + (row * table.size(1)), table.size(1) * sizeof(double));
      // Each CRC is mixed before it is added, because CRCs are linear and the sums of different rows would agree too
      // often.
      summary.digest += crc * (crc >> 32 | 1);
    }
  }
  return summary;
}

// A Pass is one call of a source. It skips the batches before `resume_at_`, and gives the others to the consumer.
class DataCursor::Pass {
 public:
  Pass(DataCursor& cursor, const Batches& batches, int64_t epoch, const Consumer& consumer)
      : cursor_(cursor), state_(cursor.state_), batches_(batches), epoch_(epoch), consumer_(consumer) {}

  PassEnd run() {
    try {
      const ScopeGuard also_on_error([&] {
        leave_source();
        if (index_ < resume_at_) random_before_pass_.restore();
        if (batches_.place() != nullptr && state_.place && state_.is_exhausted == 0)
          batches_.place()->load_state_dict(*state_.place);
      });
      const auto visitor = [this](const Batch& batch) { visit(batch); };
      enter_source();
      if (state_.is_exhausted == 0)
        batches_.seek() ? batches_.seek()(epoch_, resume_at_, visitor) : batches_.for_each(visitor);
      if (batches_.place() != nullptr && end_ == PassEnd::kExhausted) {
        state_.place = copy_of_state(*batches_.place());
        state_.is_exhausted = 1;
      }
    } catch (...) {
      // An error is ignored if it comes from a batch that is not needed yet, because it recurs when training goes on.
      if (end_ == PassEnd::kExhausted && consumer_.demand() == Demand::kNextBatch) throw;
      end_ = std::max(end_, PassEnd::kMoreRemain);
    }
    check_resume_once();
    return end_;
  }

 private:
  void break_if(bool condition, PassEnd end) {
    if (condition) end_ = std::max(end_, end);
    if (end_ != PassEnd::kExhausted) throw BreakIteration();
  }

  void visit(const Batch& batch) {
    leave_source();
    break_if(index_ < resume_at_ && consumer_.stop_requested, PassEnd::kStopped);
    const bool has_digest = replays_ && !batches_.has_unrepeatable_values();
    if (index_ < resume_at_) {
      skipped_.add(Sample(batch, has_digest).summary());
    } else {
      check_resume_once();
      break_if(consumer_.demand() != Demand::kNextBatch, PassEnd::kMoreRemain);
      cursor_.next_sample_.emplace(batch, has_digest);
      if (batches_.place() != nullptr) cursor_.next_place_ = copy_of_state(*batches_.place());
      const ScopeGuard if_not_counted([&] {
        cursor_.next_sample_.reset();
        cursor_.next_place_.reset();
      });
      consumer_.take(batch);
      break_if(consumer_.demand() == Demand::kNone, PassEnd::kMoreRemain);
    }
    ++index_;
    enter_source();
  }

  // In a resumed epoch, the source has to find the generators as it found them the first time, for each batch up to the
  // one at which training goes on. A seed that the program has set since then holds from that batch on.
  void restore_source_states() {
    if (resume_at_ == 0 || index_ > resume_at_) return;
    if (index_ == 0) {
      if (state_.start) state_.start->restore();
    } else if (const auto found = state_.draws.find(index_); found != state_.draws.end()) {
      const RandomSnapshot then(cursor_.device_, found->second);
      const bool has_new_seed = index_ == resume_at_ && then.cpu_seed() != random_before_pass_.cpu_seed();
      (has_new_seed ? random_before_pass_ : then).restore();
    } else if (index_ == resume_at_ && replays_) {
      random_before_pass_.restore();
    }
  }

  // Prepares the generators before the source makes the batch at `index_`.
  void enter_source() {
    // Each recorded state takes 5 kB. Past this many, the source draws from forked streams, which need no record.
    constexpr size_t kMostStates = 1024;
    restore_source_states();
    if (batches_.has_unrepeatable_values()) return;
    // Only a source with an order of its own gets a stream for each rank. Any other may draw its order from the
    // generator, and that order has to be the same on all ranks.
    const bool is_per_rank = consumer_.ranks_share_a_seed && batches_.has_own_order();
    if ((is_per_rank || (state_.draws.size() >= kMostStates && index_ > state_.draws.rbegin()->first)) &&
        state_.start) {
      const at::Tensor start = state_.start->saved().front();
      const uint64_t rank = is_per_rank ? cursor_.control_plane_.rank() : 0;
      const auto stream_on = [&](at::Device device) {
        return fork_rng({crc64(0, start.const_data_ptr(), start.nbytes()), static_cast<uint64_t>(epoch_),
                         static_cast<uint64_t>(index_), rank},
                        device);
      };
      streams_ = {stream_on(at::kCPU),
                  state_.draws_on_gpu != 0 && cursor_.device_.is_cuda() ? stream_on(cursor_.device_) : nullptr};
    } else if (index_ > 0 && index_ >= resume_at_) {
      source_began_at_.emplace(cursor_.device_);
    }
  }

  // Records the states that the source found, if it has drawn from the generators since enter_source().
  void leave_source() {
    streams_ = {};
    const std::optional<RandomSnapshot> before = std::exchange(source_began_at_, std::nullopt);
    if (!before || before->is_now()) return;
    const Tensors then = before->saved();
    if (!std::equal(then.begin() + 1, then.end(), before->states_now().begin() + 1, std::mem_fn(&at::Tensor::equal)))
      state_.draws_on_gpu = 1;
    if (!replays_) state_.draws.clear();
    state_.draws[index_] = before->saved();
  }

  // Throws on every rank unless the source has come back to the place at which the epoch was broken off.
  void check_resume_once() {
    if (resume_at_ == 0 || std::exchange(has_checked_, true)) return;
    struct Found {
      RowSummary consumed;
      RowSummary skipped;
      int64_t length;
      PassEnd end;
    };
    const int64_t length = replays_ ? index_ : batches_.seek() ? batches_.size().value_or(0) : resume_at_;
    Found all = {};
    for (const Found& each :
         cursor_.control_plane_.exchange(SyncPoint::kFit, Found{state_.consumed, skipped_, length, end_})) {
      all.consumed.add(each.consumed);
      all.skipped.add(each.skipped);
      // One rank's data may have ended before the run was broken off.
      all.length = std::max(all.length, each.length);
      end_ = std::max(end_, each.end);
    }
    // If a rank has left its source before it came to the place, nothing is going to be trained.
    if (end_ != PassEnd::kExhausted) return;
    const std::string so_far = c10::str("ampguard: epoch ", epoch_, " has already had ", resume_at_, " batches");
    TORCH_CHECK_VALUE(all.length >= resume_at_, so_far, ", and the data has fewer.", kRestartHint);
    if (!replays_) return;
    TORCH_CHECK_VALUE(!state_.knows_rows || all.skipped.rows == all.consumed.rows, so_far, " of ", all.consumed.rows,
                      " rows in all, but as many of these hold ", all.skipped.rows,
                      ". Finish the epoch at the old batch size.", kRestartHint);
    TORCH_CHECK_VALUE(
        !state_.knows_digest || batches_.has_unrepeatable_values() || all.skipped.digest == all.consumed.digest, so_far,
        ", but the data now begins with other rows, so some would be lost and some used twice. A source that "
        "keeps its own place or has its own generator needs Batches::stateful(). One that only augments them anew "
        "needs with_unrepeatable_values().",
        kRestartHint);
    state_.consumed = skipped_;
    state_.knows_rows = true;
    state_.knows_digest = !batches_.has_unrepeatable_values();
  }

  DataCursor& cursor_;
  State& state_;
  const Batches& batches_;
  int64_t epoch_;
  const Consumer& consumer_;
  RandomSnapshot random_before_pass_{cursor_.device_};
  int64_t resume_at_ = state_.next_index;
  bool replays_ = !batches_.seek() && batches_.place() == nullptr;
  int64_t index_ = replays_ ? 0 : resume_at_;
  RowSummary skipped_;
  bool has_checked_ = false;
  PassEnd end_ = PassEnd::kExhausted;
  std::optional<RandomSnapshot> source_began_at_;
  std::array<std::shared_ptr<void>, 2> streams_;
};

void DataCursor::begin(const Batches& batches, int64_t epoch) {
  TORCH_CHECK_VALUE(
      state_.next_index == 0 || state_.order == 0 || state_.order == order_of(batches), "ampguard: epoch ", epoch,
      " began with other rows, another batch size or another seed. Finish the epoch as it began.", kRestartHint);
  if (Stateful* place = batches.place()) {
    TORCH_CHECK_VALUE(!state_.place_is_of_other_ranks,
                      "ampguard: each rank had its own place in the data, and now there is another number of ranks.",
                      kRestartHint);
    TORCH_CHECK_VALUE(state_.next_index == 0 || state_.place,
                      "ampguard: the run was saved with no place of its source.", kRestartHint);
    if (state_.place && state_.next_index > 0) place->load_state_dict(*state_.place);
    state_.place = copy_of_state(*place);
    if (state_.next_index == 0) state_.place_at_start = state_.place;
  } else {
    state_.place = state_.place_at_start = std::nullopt;
  }
  state_.place_is_to_be_loaded = state_.place_is_of_other_ranks = false;
  state_.order = order_of(batches);
  if (state_.next_index > 0) return;
  state_.is_exhausted = 0;
  state_.knows_digest = !batches.has_unrepeatable_values();
  // The epoch may have been broken off after the source had drawn its order.
  if (state_.start && state_.start->cpu_seed() == seed_of(at::kCPU)) return state_.start->restore();
  state_.start.emplace(device_);
}

DataCursor::PassEnd DataCursor::iterate(const Batches& batches, int64_t epoch, const Consumer& consumer) {
  begin(batches, epoch);
  return Pass(*this, batches, epoch, consumer).run();
}

void DataCursor::count_batch() {
  ++state_.next_index;
  if (next_sample_) state_.consumed.add(next_sample_->summary());
  if (next_place_) state_.place = next_place_;
  next_sample_.reset();
  next_place_.reset();
}

void DataCursor::end_epoch() {
  state_ = {.place = state_.place,
            .place_at_start = state_.place_at_start,
            .place_is_to_be_loaded = state_.place_is_to_be_loaded,
            .place_is_of_other_ranks = state_.place_is_of_other_ranks};
}

void DataCursor::restart_epoch() {
  if (state_.place_is_of_other_ranks) state_ = {};
  end_epoch();
}

void DataCursor::read_place_between_epochs() {
  if (followed_ != nullptr && !has_begun() && !state_.place_is_to_be_loaded) state_.place = copy_of_state(*followed_);
}

ScopeGuard DataCursor::follow(const Batches& batches) {
  Stateful* place = batches.place();
  if (place != nullptr && state_.place && !state_.place_is_of_other_ranks && state_.place_is_to_be_loaded) {
    place->load_state_dict(*state_.place);
    state_.place_is_to_be_loaded = false;
  }
  followed_ = place;
  return ScopeGuard([this] {
    const ScopeGuard even_on_error([this] { followed_ = nullptr; });
    read_place_between_epochs();
  });
}

Batches DataCursor::whole_epoch(const Batches& batches) const {
  if (batches.place() == nullptr || !state_.place_at_start) return batches;
  return Batches::stateful(*batches.place(), [&batches, start = *state_.place_at_start](const Batches::Visitor& visit) {
    batches.place()->load_state_dict(start);
    batches.for_each(visit);
  });
}

void DataCursor::save(const StateWriter& out) {
  read_place_between_epochs();
  RowSummary all;
  for (const RowSummary& each : control_plane_.exchange(SyncPoint::kSave, state_.consumed)) all.add(each);
  out.add(Counts{{"turns", &state_.next_index}, {"order", &state_.order}});
  if (state_.knows_rows) out.add(Counts{{"rows", &all.rows}});
  if (state_.knows_digest) out.add("digest", at::scalar_tensor(static_cast<int64_t>(all.digest), at::kLong));
  const StateWriter own = out.own();
  if (state_.start) own.in("start").add(state_.start->saved());
  if (state_.place) {
    own.add(Counts{{"is_exhausted", &state_.is_exhausted}});
    own.in("place").add(*state_.place);
    own.in("place_at_start").add(state_.place_at_start.value_or(*state_.place));
  }
  if (state_.draws.empty()) return;
  std::vector<int64_t> indices;
  std::vector<Tensors> by_generator(state_.draws.begin()->second.size());
  for (const auto& [index, states] : state_.draws) {
    indices.push_back(index);
    for (size_t each = 0; each < states.size(); ++each) by_generator.at(each).push_back(states[each]);
  }
  own.add(Counts{{"draws_on_gpu", &state_.draws_on_gpu}});
  own.add("draws/turns", at::tensor(indices, at::kLong));
  for (size_t each = 0; each < by_generator.size(); ++each)
    own.add(key_of("draws/", each), at::stack(by_generator[each]));
}

Part::Restore DataCursor::check(const StateReader& in) {
  State loaded{.knows_rows = in.has("rows"), .knows_digest = in.has("digest")};
  in.read({{"turns", &loaded.next_index}, {"order", &loaded.order}});
  in.read_if_there({{"rows", &loaded.consumed.rows}});
  if (loaded.knows_digest) loaded.consumed.digest = in.tensor("digest", {}, at::kLong).item<int64_t>();
  if (control_plane_.rank() > 0) loaded.consumed = {};
  const StateReader own = in.own();
  if (own.has("start/0")) loaded.start.emplace(device_, own.in("start").numbered());
  own.read_if_there({{"draws_on_gpu", &loaded.draws_on_gpu}});
  const StateReader draws = own.in("draws");
  for (int64_t index = 0; draws.has("turns") && index < draws.tensor("turns").numel(); ++index) {
    Tensors states = draws.numbered();
    for (at::Tensor& each : states) each = each[index].clone();
    loaded.draws[draws.tensor("turns")[index].item<int64_t>()] = RandomSnapshot(device_, states).saved();
  }
  if (own.has("is_exhausted")) {
    own.read({{"is_exhausted", &loaded.is_exhausted}});
    const NamedTensors place = own.in("place").tensors();
    loaded.place = place;
    loaded.place_at_start = own.in("place_at_start").tensors();
    loaded.place_is_to_be_loaded = true;
    const auto is_another = [&](const StateReader& rank) { return !is_same_place(rank.in("place").tensors(), place); };
    loaded.place_is_of_other_ranks = !in.has_same_ranks() && std::ranges::any_of(in.ranks(), is_another);
  }
  return [this, loaded] { state_ = loaded; };
}

}  // namespace ampguard::internal

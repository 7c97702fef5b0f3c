#include "ampguard/distributed/sampler.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randperm.h>

#include <array>
#include <random>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/state.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard {

Sampler::Sampler(int64_t rows, const SamplerOptions& options)
    : rows_(rows),
      used_rows_(options.drop_last && options.batch_size > 0 ? rows - (rows % options.batch_size) : rows),
      batch_size_(options.batch_size),
      shuffle_(options.shuffle),
      seed_(options.seed),
      rank_(options.ranks ? options.ranks->rank() : 0),
      rank_count_(options.ranks ? options.ranks->size() : 1) {
  internal::check_at_least("a Sampler's rows", rows, 1);
  AMPGUARD_CHECK_OPTION(batch_size_ >= rank_count_, "batch_size", batch_size_,
                        c10::str("at least the number of ranks, ", rank_count_));
  AMPGUARD_CHECK_OPTION(used_rows_ > 0, "batch_size", batch_size_,
                        c10::str("at most the ", rows, " rows with drop_last"));
}

void Sampler::for_each_batch(int64_t epoch, int64_t first, const std::function<void(const at::Tensor&)>& visit) const {
  internal::check_at_least("epoch", epoch, 0);
  // The seed and the epoch are mixed rather than added, or the next seed would give the same orders one epoch later.
  std::array<uint32_t, 1> mixed = {};
  std::seed_seq({seed_, seed_ >> 32, static_cast<uint64_t>(epoch)}).generate(mixed.begin(), mixed.end());
  const at::Tensor order =
      shuffle_ ? at::randperm(rows_, at::make_generator<at::CPUGeneratorImpl>(mixed[0]), at::kLong) : at::Tensor();
  for (int64_t start = first * batch_size_; start < used_rows_; start += batch_size_) {
    const int64_t size = std::min(batch_size_, used_rows_ - start);
    const int64_t each = size / rank_count_;
    const int64_t left_over = size % rank_count_;
    const int64_t mine = start + (rank_ * each) + std::min(rank_, left_over);
    const int64_t length = each + (rank_ < left_over ? 1 : 0);
    if (length > 0) visit(shuffle_ ? order.narrow(0, mine, length) : at::arange(mine, mine + length, at::kLong));
  }
}

Tensors Sampler::rows_of_epoch(int64_t epoch) const {
  Tensors mine;
  for_each_batch(epoch, 0, [&](const at::Tensor& rows) { mine.push_back(rows); });
  return mine;
}

NamedTensors Sampler::state_dict() const {
  NamedTensors state;
  internal::StateWriter(state).add(
      internal::Counts{{"epochs_begun", &place_->epochs_begun}, {"batches", &place_->batches}});
  return state;
}

void Sampler::load_state_dict(const NamedTensors& state) {
  internal::StateReader(state, "ampguard: the Sampler's saved state")
      .read({{"epochs_begun", &place_->epochs_begun}, {"batches", &place_->batches}});
  place_->was_loaded = true;
}

Batches Sampler::batches(std::function<Batch(const at::Tensor& rows)> load) const {
  TORCH_CHECK_VALUE(load, "ampguard: the Sampler's function for loading rows is empty");
  const auto source = [sampler = *this, load = std::move(load)](int64_t epoch, int64_t first,
                                                                const Batches::Visitor& visit) {
    sampler.for_each_batch(epoch, first, [&](const at::Tensor& rows) { visit(load(rows)); });
  };
  const std::array<uint64_t, 3> settings = {static_cast<uint64_t>(rows_), static_cast<uint64_t>(batch_size_),
                                            shuffle_ ? seed_ + 1 : 0};
  const auto order = static_cast<int64_t>(internal::crc64(0, settings.data(), sizeof(settings)) >> 1);
  Batches batches =
      Batches::seekable(source, (rows_ / batch_size_) + (rank_ < used_rows_ % batch_size_ ? 1 : 0), order);
  batches.has_own_order_ = true;
  batches.source_ = [source, place = place_](const Batches::Visitor& visit) {
    if (!std::exchange(place->was_loaded, false) || place->batches == 0)
      *place = {.epochs_begun = place->epochs_begun + 1};
    source(place->epochs_begun - 1, place->batches, [&](const Batch& batch) {
      ++place->batches;
      visit(batch);
    });
    place->batches = 0;
  };
  return batches;
}

}  // namespace ampguard

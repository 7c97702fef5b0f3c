// A Sampler deals the rows of a data set out to the ranks, in an order that depends only on a seed and the epoch.
//
//   const ampguard::Sampler sampler(inputs.size(0), {.batch_size = 256, .ranks = ranks});
//   trainer.fit(sampler.batches([&](const torch::Tensor& rows) {
//     return ampguard::Batch{inputs.index({rows}), targets.index({rows})};
//   }), {.epochs = 10});
//
// Each row is used once an epoch: none is repeated to even the ranks out. The batch size counts the rows of all ranks
// together, so a run sees the same batches on any number of ranks, and can resume inside an epoch on another number.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "ampguard/core/batches.h"

namespace ampguard {

class Ranks;

struct SamplerOptions {
  int64_t batch_size = 1;  // The size counts all ranks' rows, and is at least the number of ranks.
  bool shuffle = true;
  uint64_t seed = 0;                       // The seed has to be the same on every rank.
  std::shared_ptr<Ranks> ranks = nullptr;  // Null stands for a single process.
  bool drop_last = false;                  // If set, the rows that do not fill a batch are left out.
};

class Sampler : public Stateful {
 public:
  Sampler(int64_t rows, const SamplerOptions& options);

  // The result holds this rank's rows of each batch, as int64 on the CPU. A last batch without any is left out.
  Tensors rows_of_epoch(int64_t epoch) const;

  // `load` turns row numbers into a batch. Trainer::fit() seeks in the result when it resumes. In a loop of your own,
  // each for_each() gives this Sampler's next epoch. A shuffled epoch takes 8 bytes of memory a row.
  Batches batches(std::function<Batch(const at::Tensor& rows)> load) const;

  // The state is the place of for_each(). If it was saved inside an epoch, the first for_each() after the load gives
  // the batches that had not been handed over yet.
  NamedTensors state_dict() const override;
  void load_state_dict(const NamedTensors& state) override;

 private:
  void for_each_batch(int64_t epoch, int64_t first, const std::function<void(const at::Tensor&)>& visit) const;

  struct Place {
    int64_t epochs_begun = 0;
    int64_t batches = 0;  // The last epoch has handed over this many batches, or 0 once it is over.
    bool was_loaded = false;
  };
  std::shared_ptr<Place> place_ = std::make_shared<Place>();
  int64_t rows_;
  int64_t used_rows_;
  int64_t batch_size_;
  bool shuffle_;
  uint64_t seed_;
  int64_t rank_;
  int64_t rank_count_;
};

}  // namespace ampguard

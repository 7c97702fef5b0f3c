// Shards holds this rank's shard of each parameter, as buckets.h divides it. A sharded optimizer steps the shards.
//
// Every rank has a parameter in full unless it is resharded, as a wrapped module's is between gathers. The shard of a
// full parameter is only a copy. The shard of a resharded parameter is all that the rank has of it.
#pragma once

#include <memory>
#include <unordered_map>

#include "ampguard/core/types.h"
#include "ampguard/distributed/internal/buckets.h"
#include "ampguard/distributed/internal/control_plane.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard::internal {

class Shards {
 public:
  // With no `ranks` nothing is split: a tensor is its own shard.
  explicit Shards(std::shared_ptr<Ranks> ranks = nullptr, int64_t bucket_bytes = 0)
      : ranks_(std::move(ranks)), bucket_bytes_(bucket_bytes) {}

  bool are_split() const { return ranks_ != nullptr; }
  ControlPlane& control_plane() { return ranks_ ? ranks_->control_plane() : alone_; }
  Ranks& ranks() const { return *ranks_; }
  int64_t bucket_bytes() const { return bucket_bytes_; }

  // make_shard() returns this rank's shard of any tensor. If tensors are split, that is a copy on the ranks' device.
  at::Tensor make_shard(const at::Tensor& full) const;
  std::vector<int64_t> shard_sizes(const at::Tensor& full) const;
  // full_tensor() all-gathers the ranks' shards, and so is a collective.
  at::Tensor full_tensor(const at::Tensor& shard, at::IntArrayRef sizes) const;
  // The deferred form lets a save hold one full tensor at a time. Its collective runs when the result is fetched.
  at::Tensor deferred_full_tensor(const at::Tensor& shard, at::IntArrayRef sizes) const;

  // A parameter's shard is always the same tensor. These calls first bring it up to date if the parameter is full.
  at::Tensor shard_of(const at::Tensor& parameter) { return shards_of({parameter}).front(); }
  Tensors shards_of(const Tensors& parameters);
  // The shard agrees if it still holds this rank's part of the full `parameter`.
  bool shard_agrees_with(const at::Tensor& parameter) const;
  // `shard` is any tensor that is shaped like a shard of `parameter`. The result is a view of it.
  at::Tensor without_padding(const at::Tensor& shard, const at::Tensor& parameter) const;
  // load() sets the shard, and also the parameter unless that is resharded.
  void load(const at::Tensor& parameter, const at::Tensor& full);
  // This collective writes all ranks' shards into `parameters`, except into those that are resharded on this rank.
  void all_gather(const Tensors& parameters);

  // reshard() frees the parameters' memory, so that reading one throws. It keeps their storages, so that autograd's
  // saved views and cuDNN's layout of an RNN's weights are right again after allocate_unsharded() and all_gather().
  void reshard(const Tensors& parameters);
  void allocate_unsharded(const Tensors& parameters);
  bool is_resharded(const at::Tensor& parameter) const;

 private:
  struct Entry {
    at::Tensor parameter;  // The parameter is held so that its address is not reused.
    at::Tensor shard;
    bool resharded = false;
  };

  void all_gather_bucket(const Tensors& parameters, const Bucket& bucket);

  std::shared_ptr<Ranks> ranks_;
  int64_t bucket_bytes_;
  ControlPlane alone_;
  std::unordered_map<const void*, Entry> entries_;
};

}  // namespace ampguard::internal

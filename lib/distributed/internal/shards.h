// Each rank's shard of each parameter, as buckets.h cuts it. A sharded optimizer steps the shards.
//
// A parameter is whole on every rank unless it is resharded, as a wrapped module's is between gathers. While it is
// whole it is the truth and its shard is a copy; while it is resharded the shard is all there is.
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
  // Of the ranks that hold the shards.
  ControlPlane& control_plane() { return ranks_ ? ranks_->control_plane() : alone_; }
  Ranks& ranks() const { return *ranks_; }
  int64_t bucket_bytes() const { return bucket_bytes_; }

  // This rank's shard of any tensor. If it is split, that is a copy on the ranks' device.
  at::Tensor make_shard(const at::Tensor& whole) const;
  std::vector<int64_t> shard_sizes(const at::Tensor& whole) const;
  // Collective: the whole of what each rank has a shard of.
  at::Tensor full_tensor(const at::Tensor& local_shard, at::IntArrayRef sizes) const;

  // The same, but deferred, so that a save holds one whole tensor at a time. Fetching it is what is collective.
  at::Tensor deferred_full_tensor(const at::Tensor& local_shard, at::IntArrayRef sizes) const;

  // Always the same tensor for the same parameter, and brought up to date if the parameter is whole.
  at::Tensor shard_of(const at::Tensor& parameter) { return shards_of({parameter}).front(); }
  Tensors shards_of(const Tensors& parameters);
  // Whether the shard still holds this rank's part of the whole `parameter`.
  bool shard_agrees_with(const at::Tensor& parameter) const;
  // A view of something shaped like a shard of `parameter`, without the padding at its end.
  at::Tensor without_padding(const at::Tensor& local_shard, const at::Tensor& parameter) const;
  // Sets the shard, and the parameter if it is whole.
  void load(const at::Tensor& parameter, const at::Tensor& whole);
  // Collective: writes all ranks' shards into `parameters`. Those that are resharded on this rank are left so.
  void all_gather(const Tensors& parameters);

  // Frees the parameters' memory and keeps their storages, so that views which autograd saved, and the layout that
  // cuDNN wants of an RNN's weights, are right again after allocate_unsharded() and spread(). Reading one meanwhile
  // throws.
  void reshard(const Tensors& parameters);
  void allocate_unsharded(const Tensors& parameters);
  bool is_resharded(const at::Tensor& parameter) const;

 private:
  struct Entry {
    at::Tensor parameter;  // held, so that its address is not reused
    at::Tensor local_shard;
    bool resharded = false;
  };

  void all_gather_bucket(const Tensors& parameters, const Bucket& bucket);

  std::shared_ptr<Ranks> ranks_;
  int64_t bucket_bytes_;
  ControlPlane alone_;
  std::unordered_map<const void*, Entry> entries_;
};

}  // namespace ampguard::internal

#include "ampguard/distributed/internal/shards.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <map>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/distributed/internal/rank_sync.h"

namespace ampguard::internal {
namespace {

void copy_shard(const at::Tensor& shard, const at::Tensor& full, int64_t rank) {
  const at::Tensor mine = fetched(full).detach().reshape(-1).slice(0, rank * shard.numel(), (rank + 1) * shard.numel());
  shard.narrow(0, 0, mine.numel()).copy_(mine);
}

}  // namespace

std::vector<int64_t> Shards::shard_sizes(const at::Tensor& full) const {
  return are_split() ? std::vector{shard_length(full, ranks_->size())} : full.sizes().vec();
}

at::Tensor Shards::make_shard(const at::Tensor& full) const {
  if (!are_split()) return full;
  at::Tensor shard = at::zeros(shard_sizes(full), at::device(ranks_->device()).dtype(full.scalar_type()));
  copy_shard(shard, full, ranks_->rank());
  return shard;
}

at::Tensor Shards::full_tensor(const at::Tensor& shard, at::IntArrayRef sizes) const {
  if (!are_split()) return shard;
  const at::Tensor padded = shard.new_empty({shard.numel() * ranks_->size()});
  ranks_->collectives().all_gather(padded, shard.contiguous()).wait();
  return padded.narrow(0, 0, c10::multiply_integers(sizes)).view(sizes);
}

at::Tensor Shards::deferred_full_tensor(const at::Tensor& shard, at::IntArrayRef sizes) const {
  if (!are_split()) return shard;
  return deferred(sizes, shard.scalar_type(), {[this, shard, sizes = sizes.vec()] {
                    return full_tensor(fetched(shard).to(ranks_->device()), sizes);
                  }});
}

Tensors Shards::shards_of(const Tensors& parameters) {
  if (!are_split()) return parameters;
  Tensors shards;
  MultiTensorApply multi_apply;
  for (const at::Tensor& parameter : parameters) {
    Entry& entry = entries_[identity_of(parameter)];
    if (!entry.shard.defined()) {
      entry = {.parameter = parameter, .shard = make_shard(parameter)};
    } else if (!entry.resharded && entry.shard.scalar_type() != parameter.scalar_type()) {
      entry.shard.set_data(make_shard(parameter));
    } else if (!entry.resharded) {
      multi_apply.write_rows(kernels::ApplyKind::kCopyBytes, entry.shard.unsqueeze(0), parameter,
                             ranks_->rank() * entry.shard.numel());
    }
    shards.push_back(entry.shard);
  }
  multi_apply.launch();
  return shards;
}

bool Shards::shard_agrees_with(const at::Tensor& parameter) const {
  return make_shard(parameter).view(at::kByte).equal(
      entries_.at(identity_of(parameter)).shard.detach().view(at::kByte));
}

at::Tensor Shards::without_padding(const at::Tensor& shard, const at::Tensor& parameter) const {
  if (!are_split()) return shard;
  return shard.slice(0, 0, std::max<int64_t>(parameter.numel() - (ranks_->rank() * shard.numel()), 0));
}

void Shards::load(const at::Tensor& parameter, const at::Tensor& full) {
  if (!is_resharded(parameter)) overwrite_buffer(parameter, full);
  bump_version(parameter);
  if (are_split()) copy_shard(shard_of(parameter), full, ranks_->rank());
}

void Shards::all_gather_bucket(const Tensors& parameters, const Bucket& bucket) {
  const at::Tensor mine = at::zeros({bucket.width}, at::device(ranks_->device()).dtype(bucket.type));
  MultiTensorApply multi_apply;
  for (const Bucket::Slot& slot : bucket.slots)
    multi_apply.copy(slot.columns_of(mine), entries_.at(identity_of(parameters[slot.index])).shard);
  multi_apply.launch();
  const at::Tensor all = mine.new_empty({ranks_->size(), bucket.width});
  ranks_->collectives().all_gather(all, mine).wait_on_stream();
  for (const Bucket::Slot& slot : bucket.slots) {
    // The write bypasses the version counter, because backward gathers the very values that the graph saved.
    const at::Tensor& parameter = parameters[slot.index];
    if (!is_resharded(parameter)) multi_apply.read_rows(unversioned(parameter), slot.columns_of(all));
  }
  multi_apply.launch();
}

void Shards::all_gather(const Tensors& parameters) {
  if (!are_split()) return;
  for (const Bucket& bucket : make_buckets(parameters, ranks_->size(), bucket_bytes_, /*widen=*/false)) {
    or_end_job(ranks_->collectives(), [&] { all_gather_bucket(parameters, bucket); });
  }
  before_waiting_for_device(*ranks_);
}

void Shards::reshard(const Tensors& parameters) {
  for (const at::Tensor& parameter : parameters) {
    entries_.at(identity_of(parameter)).resharded = true;
    take_memory(
        parameter,
        "ampguard: this parameter belongs to a wrapped module, and this rank holds only a share of it. Use it inside "
        "an ampguard::Gathered guard, on the guard's own thread.");
  }
}

void Shards::allocate_unsharded(const Tensors& parameters) {
  const c10::DeviceGuard on_device(ranks_->device());
  std::map<const void*, size_t> bytes_in_use;
  for (const at::Tensor& parameter : parameters) bytes_in_use[identity_of_memory(parameter)] += parameter.nbytes();
  for (const at::Tensor& parameter : parameters) {
    const auto in_use = bytes_in_use.extract(identity_of_memory(parameter));
    if (!in_use) continue;
    const size_t bytes = parameter.storage().nbytes();
    const at::Tensor memory = at::empty({static_cast<int64_t>(bytes)}, at::device(ranks_->device()).dtype(at::kByte));
    // cuDNN reads the places of the biases even of an RNN that has none.
    if (in_use.mapped() < bytes) memory.zero_();
    give_memory(parameter, memory);
  }
  for (const at::Tensor& parameter : parameters) entries_.at(identity_of(parameter)).resharded = false;
}

bool Shards::is_resharded(const at::Tensor& parameter) const {
  const auto found = entries_.find(identity_of(parameter));
  return found != entries_.end() && found->second.resharded;
}

}  // namespace ampguard::internal

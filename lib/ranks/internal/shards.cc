#include "ampguard/ranks/internal/shards.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <map>

#include "ampguard/base/internal/bulk.h"
#include "ampguard/base/internal/deferred.h"
#include "ampguard/base/internal/libtorch_private.h"
#include "ampguard/base/internal/snapshots.h"
#include "ampguard/ranks/internal/agreement.h"

namespace ampguard::internal {
namespace {

constexpr auto kCopy = kernels::MoveKind::kCopyBytes;

void copy_piece(const at::Tensor& piece, const at::Tensor& whole, int64_t rank) {
  const at::Tensor mine =
      fetched(whole).detach().reshape(-1).slice(0, rank * piece.numel(), (rank + 1) * piece.numel());
  piece.narrow(0, 0, mine.numel()).copy_(mine);
}

}  // namespace

std::vector<int64_t> Shards::sizes_of_piece(const at::Tensor& whole) const {
  return are_split() ? std::vector{piece_length(whole, ranks_->size())} : whole.sizes().vec();
}

at::Tensor Shards::cut(const at::Tensor& whole) const {
  if (!are_split()) return whole;
  at::Tensor piece = at::zeros(sizes_of_piece(whole), at::device(ranks_->device()).dtype(whole.scalar_type()));
  copy_piece(piece, whole, ranks_->rank());
  return piece;
}

at::Tensor Shards::join(const at::Tensor& piece, at::IntArrayRef sizes) const {
  if (!are_split()) return piece;
  const at::Tensor padded = piece.new_empty({piece.numel() * ranks_->size()});
  ranks_->collectives().all_gather(padded, piece.contiguous()).wait();
  return padded.narrow(0, 0, c10::multiply_integers(sizes)).view(sizes);
}

at::Tensor Shards::join_to_save(const at::Tensor& piece, at::IntArrayRef sizes) const {
  if (!are_split()) return piece;
  return deferred(sizes, piece.scalar_type(),
                  {[this, piece, sizes = sizes.vec()] { return join(fetched(piece).to(ranks_->device()), sizes); }});
}

Tensors Shards::pieces_of(const Tensors& parameters) {
  if (!are_split()) return parameters;
  Tensors pieces;
  Bulk bulk;
  for (const at::Tensor& parameter : parameters) {
    Entry& entry = entries_[identity_of(parameter)];
    if (!entry.piece.defined()) {
      entry = {.parameter = parameter, .piece = cut(parameter)};
    } else if (!entry.hollow && entry.piece.scalar_type() != parameter.scalar_type()) {
      entry.piece.set_data(cut(parameter));
    } else if (!entry.hollow &&
               !bulk.try_to_move(kCopy, entry.piece, parameter, ranks_->rank() * entry.piece.numel())) {
      copy_piece(entry.piece, parameter, ranks_->rank());
    }
    pieces.push_back(entry.piece);
  }
  bulk.launch();
  return pieces;
}

bool Shards::piece_agrees_with(const at::Tensor& parameter) const {
  return cut(parameter).view(at::kByte).equal(entries_.at(identity_of(parameter)).piece.detach().view(at::kByte));
}

at::Tensor Shards::without_padding(const at::Tensor& piece, const at::Tensor& parameter) const {
  if (!are_split()) return piece;
  return piece.slice(0, 0, std::max<int64_t>(parameter.numel() - (ranks_->rank() * piece.numel()), 0));
}

void Shards::load(const at::Tensor& parameter, const at::Tensor& whole) {
  if (!is_hollow(parameter)) overwrite_buffer(parameter, whole);
  bump_version(parameter);
  if (are_split()) copy_piece(piece_of(parameter), whole, ranks_->rank());
}

void Shards::spread_bucket(const Tensors& parameters, const Bucket& bucket) {
  const at::Tensor mine = at::zeros({bucket.width}, at::device(ranks_->device()).dtype(bucket.type));
  Bulk bulk;
  for (const Bucket::Member& member : bucket.members) {
    const at::Tensor& piece = entries_.at(identity_of(parameters[member.index])).piece;
    if (!bulk.try_to_copy(member.columns_of(mine), piece)) member.columns_of(mine).copy_(piece);
  }
  bulk.launch();
  const at::Tensor all = mine.new_empty({ranks_->size(), bucket.width});
  ranks_->collectives().all_gather(all, mine).wait_on_stream();
  for (const Bucket::Member& member : bucket.members) {
    if (is_hollow(parameters[member.index])) continue;
    // Not through its version counter: backward gathers the very values that the graph saved.
    const at::Tensor weight = unversioned(parameters[member.index]);
    if (bulk.try_to_move(kCopy, weight, member.columns_of(all))) continue;
    const at::Tensor flat = weight.is_contiguous() ? weight.view(-1) : weight.new_empty({weight.numel()});
    for_matching_views(member.columns_of(all), flat, [](const auto& from, const auto& to) { to.copy_(from); });
    if (!weight.is_contiguous()) weight.copy_(flat.view(weight.sizes()));
  }
  bulk.launch();
}

void Shards::spread(const Tensors& parameters) {
  if (!are_split()) return;
  for (const Bucket& bucket : make_buckets(parameters, ranks_->size(), bucket_bytes_, /*widen=*/false)) {
    or_end_job(ranks_->collectives(), [&] { spread_bucket(parameters, bucket); });
  }
  before_waiting_for_device(*ranks_);
}

void Shards::hollow_out(const Tensors& parameters) {
  for (const at::Tensor& parameter : parameters) {
    entries_.at(identity_of(parameter)).hollow = true;
    take_memory(
        parameter,
        "ampguard: this parameter belongs to a wrapped module, and this rank holds only a share of it. Use it inside "
        "an ampguard::Gathered guard, on the guard's own thread.");
  }
}

void Shards::make_room(const Tensors& parameters) {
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
  for (const at::Tensor& parameter : parameters) entries_.at(identity_of(parameter)).hollow = false;
}

bool Shards::is_hollow(const at::Tensor& parameter) const {
  const auto found = entries_.find(identity_of(parameter));
  return found != entries_.end() && found->second.hollow;
}

}  // namespace ampguard::internal

// Each rank's piece of each parameter, as buckets.h cuts it. A sharded optimizer steps the pieces.
//
// A parameter is whole on every rank unless it is hollow, as a wrapped module's is between gathers. While it is
// whole it is the truth and its piece is a copy; while it is hollow the piece is all there is.
#pragma once

#include <memory>
#include <unordered_map>

#include "ampguard/base/types.h"
#include "ampguard/ranks/internal/buckets.h"
#include "ampguard/ranks/internal/meetings.h"
#include "ampguard/ranks/ranks.h"

namespace ampguard::internal {

class Shards {
 public:
  // With no `ranks` nothing is split: a tensor is its own piece.
  explicit Shards(std::shared_ptr<Ranks> ranks = nullptr, int64_t bucket_bytes = 0)
      : ranks_(std::move(ranks)), bucket_bytes_(bucket_bytes) {}

  bool are_split() const { return ranks_ != nullptr; }
  // Of the ranks that hold the pieces.
  Meetings& meetings() { return ranks_ ? ranks_->meetings() : alone_; }
  Ranks& ranks() const { return *ranks_; }
  int64_t bucket_bytes() const { return bucket_bytes_; }

  // This rank's piece of any tensor. If it is split, that is a copy on the ranks' device.
  at::Tensor cut(const at::Tensor& whole) const;
  std::vector<int64_t> sizes_of_piece(const at::Tensor& whole) const;
  // Collective: the whole of what each rank has a piece of.
  at::Tensor join(const at::Tensor& piece, at::IntArrayRef sizes) const;

  // The same, but deferred, so that a save holds one whole tensor at a time. Fetching it is what is collective.
  at::Tensor join_to_save(const at::Tensor& piece, at::IntArrayRef sizes) const;

  // Always the same tensor for the same parameter, and brought up to date if the parameter is whole.
  at::Tensor piece_of(const at::Tensor& parameter) { return pieces_of({parameter}).front(); }
  Tensors pieces_of(const Tensors& parameters);
  // Whether the piece still holds this rank's part of the whole `parameter`.
  bool piece_agrees_with(const at::Tensor& parameter) const;
  // A view of something shaped like a piece of `parameter`, without the padding at its end.
  at::Tensor without_padding(const at::Tensor& piece, const at::Tensor& parameter) const;
  // Sets the piece, and the parameter if it is whole.
  void load(const at::Tensor& parameter, const at::Tensor& whole);
  // Collective: writes all ranks' pieces into `parameters`. Those that are hollow on this rank are left so.
  void spread(const Tensors& parameters);

  // Frees the parameters' memory and keeps their storages, so that views which autograd saved, and the layout that
  // cuDNN wants of an RNN's weights, are right again after make_room() and spread(). Reading one meanwhile throws.
  void hollow_out(const Tensors& parameters);
  void make_room(const Tensors& parameters);
  bool is_hollow(const at::Tensor& parameter) const;

 private:
  struct Entry {
    at::Tensor parameter;  // held, so that its address is not reused
    at::Tensor piece;
    bool hollow = false;
  };

  void spread_bucket(const Tensors& parameters, const Bucket& bucket);

  std::shared_ptr<Ranks> ranks_;
  int64_t bucket_bytes_;
  Meetings alone_;
  std::unordered_map<const void*, Entry> entries_;
};

}  // namespace ampguard::internal

// Nothing says which axes of a batch are its rows and its time steps. These are the guesses, which the shrinker tries.
#pragma once

#include "ampguard/diagnose/internal/recorded_window.h"

namespace ampguard::internal {

// An Axis runs through several of a batch's tensors, and may run through one twice, as time does through a mask.
struct Axis {
  std::vector<std::pair<size_t, int64_t>> places;  // Each is a tensor's index and one of its axes.
  std::optional<size_t> lengths = std::nullopt;    // This tensor holds a length along the axis for each row.

  int64_t size_in(const Batch& batch) const { return batch[places[0].first].size(places[0].second); }
  bool is_the_rows() const { return places[0].second == 0 && !lengths; }
  bool operator==(const Axis&) const = default;
};

// The likeliest axes come first.
std::vector<Axis> possible_axes(const Batch& batch);

// The result has only the entries `kept` along the axis.
RecordedBatch cut_along(const RecordedBatch& batch, const Axis& axis, const std::vector<int64_t>& kept);

}  // namespace ampguard::internal

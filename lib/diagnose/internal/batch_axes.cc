#include "ampguard/diagnose/internal/batch_axes.h"

#include <ATen/ops/tensor.h>

namespace ampguard::internal {
namespace {

using Places = std::vector<std::pair<size_t, int64_t>>;

// Axes of one size are most likely one axis. But a batch may have as many rows as steps, or as many steps as features.
std::vector<Places> groups_among(const Places& all) {
  const auto having = [&](const std::function<bool(size_t, int64_t)>& holds) {
    Places some;
    std::ranges::copy_if(all, std::back_inserter(some),
                         [&](const auto& place) { return holds(place.first, place.second); });
    return some;
  };
  const auto is_first = [&](size_t tensor, int64_t axis) {
    return std::ranges::none_of(all, [&](const auto& other) { return other.first == tensor && other.second < axis; });
  };
  const auto is_last = [&](size_t tensor, int64_t axis) {
    return std::ranges::none_of(all, [&](const auto& other) { return other.first == tensor && other.second > axis; });
  };
  std::vector<Places> groups;
  // Cutting two axes at once would keep only their diagonal, so one axis of each tensor is tried first.
  groups.push_back(having(is_first));
  groups.push_back(all);
  groups.push_back(having(is_last));
  groups.push_back(having([](size_t /*tensor*/, int64_t axis) { return axis > 0; }));
  for (const auto& place : all)
    groups.push_back(having([&](size_t /*tensor*/, int64_t axis) { return axis == place.second; }));
  return groups;
}

// Returns the largest value of a tensor that could hold lengths of at most `size`.
std::optional<int64_t> longest_in(const at::Tensor& tensor, int64_t size) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.dim() != 1 || tensor.numel() == 0 ||
      !at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false))
    return std::nullopt;
  const auto longest = tensor.max().item<int64_t>();
  return tensor.min().item<int64_t>() >= 0 && longest <= size ? std::optional(longest) : std::nullopt;
}

}  // namespace

std::vector<Axis> possible_axes(const Batch& batch) {
  std::vector<std::pair<int64_t, Places>> by_size;
  for (size_t index = 0; index < batch.size(); ++index) {
    for (int64_t axis = 0; batch[index].defined() && axis < batch[index].dim(); ++axis) {
      const int64_t size = batch[index].size(axis);
      if (size < 2) continue;
      auto same = std::ranges::find(by_size, size, &decltype(by_size)::value_type::first);
      (same != by_size.end() ? *same : by_size.emplace_back(size, Places())).second.emplace_back(index, axis);
    }
  }
  std::vector<Axis> axes;
  for (const auto& [size, all] : by_size) {
    for (const Places& places : groups_among(all)) {
      if (places.empty() || std::ranges::find(axes, Axis{places}) != axes.end()) continue;
      // Lengths that reach the end of the axis are surely its own. Others may as well be labels.
      const auto plain = static_cast<ptrdiff_t>(axes.size());
      axes.push_back({places});
      for (size_t index = 0; index < batch.size(); ++index) {
        const std::optional<int64_t> longest = longest_in(batch[index], size);
        if (!longest || std::ranges::count(places, index, &Places::value_type::first) > 0) continue;
        axes.insert(*longest == size ? axes.begin() + plain : axes.end(), {.places = places, .lengths = index});
      }
    }
  }
  return axes;
}

RecordedBatch cut_along(const RecordedBatch& batch, const Axis& axis, const std::vector<int64_t>& kept) {
  RecordedBatch cut = batch;
  const int64_t size = axis.size_in(batch.tensors);
  const at::Tensor indices = at::tensor(kept, at::kLong);
  for (const auto& [index, dim] : axis.places) {
    at::Tensor& tensor = cut.tensors[index];
    tensor = tensor.detach().index_select(dim, indices.to(tensor.device())).requires_grad_(tensor.requires_grad());
  }
  if (axis.lengths) {
    at::Tensor& lengths = cut.tensors[*axis.lengths];
    // A row that had a step keeps one, or it could fail for being empty.
    const at::Tensor left = lengths.unsqueeze(1).gt(indices.to(lengths.device())).sum(1);
    lengths = left.maximum(lengths.clamp_max(1)).to(lengths.scalar_type());
  }
  cut.cut = Cut{.size = size, .kept = kept};
  cut.share *= static_cast<double>(kept.size()) / static_cast<double>(size);
  return cut;
}

}  // namespace ampguard::internal

#include "ampguard/core/internal/packs.h"

#include <ATen/ops/empty.h>

#include <map>

#include "ampguard/core/internal/multi_tensor_apply.h"
#include "ampguard/core/internal/snapshots.h"

namespace ampguard::internal {
namespace {

Tensors places_in(const at::Tensor& packed, const Tensors& tensors) {
  Tensors places;
  for (int64_t offset = 0; const at::Tensor& tensor : tensors) {
    places.push_back(packed.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
    offset += tensor.numel();
  }
  return places;
}

}  // namespace

at::Tensor pack(const Tensors& tensors, const at::TensorOptions& options) {
  int64_t length = 0;
  for (const at::Tensor& tensor : tensors) length += tensor.numel();
  at::Tensor packed = at::empty({length}, options);
  MultiTensorApply multi_apply;
  for (size_t index = 0; const at::Tensor& place : places_in(packed, tensors)) {
    const at::Tensor& tensor = tensors[index++];
    if (!multi_apply.try_to_copy(place, tensor)) place.copy_(tensor.detach());
  }
  multi_apply.launch();
  return packed;
}

void unpack(const at::Tensor& packed, const Tensors& tensors) {
  MultiTensorApply multi_apply;
  for (size_t index = 0; const at::Tensor& place : places_in(packed, tensors)) {
    const at::Tensor& tensor = tensors[index++];
    if (!multi_apply.try_to_copy(tensor, place)) overwrite_buffer(tensor, place);
  }
  multi_apply.launch();
}

void update_in_packs(const std::vector<std::pair<at::Tensor, at::Tensor>>& pairs,
                     const std::function<void(const at::Tensor&, const at::Tensor&)>& update) {
  // A tensor of this size keeps a GPU busy for about as long as a launch takes.
  constexpr int64_t kFull = 1 << 20;
  struct Open {
    Tensors targets;
    Tensors sources;
    int64_t length = 0;
  };
  const auto run = [&](const Open& full) {
    if (full.targets.empty()) return;
    const at::Tensor targets = pack(full.targets, full.targets.front().options());
    update(targets, pack(full.sources, full.sources.front().options()));
    unpack(targets, full.targets);
  };
  std::map<std::tuple<at::DeviceIndex, at::ScalarType, at::ScalarType>, Open> packs;
  for (const auto& [target, source] : pairs) {
    if (!target.is_cuda() || target.numel() >= kFull) {
      update(target, source);
      continue;
    }
    Open& open = packs[{target.device().index(), target.scalar_type(), source.scalar_type()}];
    open.targets.push_back(target);
    open.sources.push_back(source);
    open.length += target.numel();
    if (open.length >= kFull) run(std::exchange(open, {}));
  }
  for (const auto& [types, open] : packs) run(open);
}

}  // namespace ampguard::internal

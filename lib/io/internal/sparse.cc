#include "ampguard/io/internal/sparse.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <array>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/state.h"

namespace ampguard::internal {
namespace {

// The order is part of the saved format.
constexpr std::array kLayouts = {at::kSparse, at::kSparseCsr, at::kSparseBsr, at::kSparseCsc, at::kSparseBsc};

at::Tensor unpack(const at::Tensor& values, const StateReader& in) {
  int64_t layout = 0;
  int64_t merged = 0;
  in.read({{"layout", &layout}, {"merged", &merged}});
  TORCH_CHECK_VALUE(layout < std::ssize(kLayouts), "it has a sparse tensor of an unknown layout");
  const at::Tensor shape = in.tensor("sizes", {in.tensor("sizes").numel()}, at::kLong);
  const at::IntArrayRef sizes(shape.const_data_ptr<int64_t>(), shape.numel());
  if (kLayouts.at(layout) == at::kSparse)
    return checked_sparse_tensor(in.tensor("indices"), values, sizes, merged != 0);
  return checked_compressed_tensor(in.tensor("compressed"), in.tensor("indices"), values, sizes, kLayouts.at(layout));
}

}  // namespace

NamedTensors with_sparse_packed(const NamedTensors& state) {
  NamedTensors packed;
  for (const auto& item : state) {
    int64_t layout =
        item->defined() ? std::ranges::find(kLayouts, item->layout()) - kLayouts.begin() : std::ssize(kLayouts);
    if (layout == std::ssize(kLayouts)) {
      packed.insert(item.key(), *item);
      continue;
    }
    const at::Tensor tensor = item->detach();
    packed.insert(item.key(), tensor.is_sparse() ? unmerged_values(tensor) : tensor.values());
    const StateWriter out = StateWriter(packed).in("sparse").in(item.key());
    int64_t merged = tensor.is_sparse() && tensor.is_coalesced() ? 1 : 0;
    out.add(Counts{{"layout", &layout}, {"merged", &merged}});
    out.add("sizes", at::tensor(tensor.sizes(), at::kLong));
    if (tensor.is_sparse()) {
      out.add("indices", unmerged_indices(tensor));
      continue;
    }
    const bool by_rows = tensor.layout() == at::kSparseCsr || tensor.layout() == at::kSparseBsr;
    out.add("compressed", by_rows ? tensor.crow_indices() : tensor.ccol_indices());
    out.add("indices", by_rows ? tensor.col_indices() : tensor.row_indices());
  }
  return packed;
}

NamedTensors with_sparse_unpacked(const NamedTensors& packed) {
  NamedTensors state;
  const StateReader sparse = StateReader(packed, "it").in("sparse");
  for (const auto& item : packed) {
    if (item.key().starts_with("sparse/")) continue;
    const StateReader in = sparse.in(item.key());
    state.insert(item.key(), in.has("layout") ? unpack(fetched(*item), in) : *item);
  }
  return state;
}

}  // namespace ampguard::internal

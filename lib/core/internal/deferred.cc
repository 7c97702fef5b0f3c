#include "ampguard/core/internal/deferred.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {
namespace {

constexpr int64_t kSliceElements = int64_t{1} << 17;

void delete_fetch(void* fetch) { delete static_cast<Fetch*>(fetch); }

const Fetch* fetch_of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_meta() && tensor.has_storage()
             ? tensor.storage().data_ptr().cast_context<Fetch>(delete_fetch)
             : nullptr;
}

}  // namespace

at::Tensor deferred(at::IntArrayRef sizes, at::ScalarType type, Fetch fetch) {
  return at::for_blob(nullptr, sizes)
      .context(new Fetch(std::move(fetch)), delete_fetch)
      .options(at::device(at::kMeta).dtype(type))
      .target_device(at::Device(at::kMeta))
      .make_tensor();
}

bool is_deferred(const at::Tensor& tensor) { return fetch_of(tensor) != nullptr; }

at::Tensor fetched(const at::Tensor& tensor) { return is_deferred(tensor) ? fetch_of(tensor)->whole() : tensor; }

void copy_values(const at::Tensor& to, const at::Tensor& from) {
  if (is_deferred(from) && fetch_of(from)->into) {
    fetch_of(from)->into(to);
  } else {
    to.copy_(fetched(from).detach());
  }
}

at::Tensor fit_for(const at::Tensor& tensor, const at::Tensor& values) {
  if (values.layout() == tensor.layout() && values.dtype() == tensor.dtype()) return values.detach();
  at::Tensor fitted = fetched(values).detach();
  if (fitted.layout() != tensor.layout()) fitted = fitted.to_dense();
  if (fitted.layout() != tensor.layout()) {
    const bool in_blocks = tensor.layout() == at::kSparseBsr || tensor.layout() == at::kSparseBsc;
    const std::vector<int64_t> block =
        in_blocks ? tensor.values().sizes().slice(tensor.dim() - tensor.dense_dim() - 1, 2).vec()
                  : std::vector<int64_t>();
    fitted = fitted.to_sparse(tensor.layout(), in_blocks ? at::OptionalIntArrayRef(block) : std::nullopt,
                              tensor.dense_dim());
  }
  return fitted.to(tensor.scalar_type());
}

void overwrite_buffer(const at::Tensor& buffer, const at::Tensor& values) {
  if (buffer.layout() == at::kStrided && buffer.sizes() == values.sizes() &&
      at::has_internal_overlap(buffer) != at::MemOverlap::Yes) {
    // The copy bypasses the version counter, because a graph that is still in use may have saved this buffer.
    copy_values(unversioned(buffer), values);
    return;
  }
  const at::Tensor fitted = fit_for(buffer, fetched(values)).to(buffer.device());
  if (buffer.layout() == at::kStrided || buffer.is_sparse()) {
    buffer.set_data(fitted.clone());
  } else {
    // On a compressed layout, set_data() leaves the elements as they were.
    const at::NoGradGuard no_grad;
    buffer.resize_as_sparse_(fitted).copy_(fitted);
  }
}

void for_each_slice(const Tensors& alike, const std::function<void(const Tensors&)>& visit) {
  const at::Tensor& first = alike.front();
  if (first.numel() <= kSliceElements) {
    visit(alike);
    return;
  }
  const int64_t rows_each = kSliceElements / (first.numel() / first.size(0));
  for (int64_t row = 0; row < first.size(0); row += std::max<int64_t>(rows_each, 1)) {
    Tensors views;
    for (const at::Tensor& tensor : alike)
      views.push_back(rows_each == 0 ? tensor.select(0, row) : tensor.slice(0, row, row + rows_each));
    for_each_slice(views, visit);
  }
}

}  // namespace ampguard::internal

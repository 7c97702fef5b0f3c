#include "ampguard/nn/internal/scatter_gather.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {
namespace {

template <class Layout>
void default_or_check(std::vector<Layout>& layouts, size_t count, const char* what) {
  if (layouts.empty()) layouts.resize(count);
  TORCH_CHECK_VALUE(layouts.size() == count, "ampguard: DataParallel's options describe ", layouts.size(), " ", what,
                    ", but there are ", count);
}

int64_t checked_axis(const at::Tensor& tensor, int64_t axis, const char* what, size_t index) {
  TORCH_CHECK_VALUE(axis >= -tensor.dim() && axis < tensor.dim(), "ampguard: ", what, " ", index, " is ",
                    tensor.sizes(), ", which has no batch axis ", axis,
                    "; if it has none, set its axis to std::nullopt");
  return axis < 0 ? axis + tensor.dim() : axis;
}

int64_t count_rows(const Tensors& inputs, const std::vector<InputLayout>& layouts) {
  std::optional<int64_t> rows;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const std::optional<int64_t> axis = layouts[index].axis;
    if (!inputs[index].defined() || !axis) continue;
    const int64_t size = inputs[index].size(checked_axis(inputs[index], *axis, "input", index));
    TORCH_CHECK_VALUE(rows.value_or(size) == size, "ampguard: input ", index, " has ", size, " rows on axis ", *axis,
                      ", but earlier inputs have ", rows.value_or(0));
    rows = size;
  }
  TORCH_CHECK_VALUE(rows, "ampguard: DataParallel needs at least one input with a batch axis");
  return rows.value_or(0);
}

at::Tensor concatenate(Tensors parts, int64_t axis, bool pad, size_t index) {
  std::vector<int64_t> longest = parts.front().sizes().vec();
  for (const at::Tensor& part : parts) {
    for (int64_t dim = 0; dim < std::ssize(longest); ++dim) {
      TORCH_CHECK_VALUE(part.dim() == std::ssize(longest) && (pad || dim == axis || part.size(dim) == longest[dim]),
                        "ampguard: output ", index, " is ", parts.front().sizes(), " on one replica and ", part.sizes(),
                        " on another. If these are sequences of different lengths, set its layout's pad.");
      longest[dim] = std::max(longest[dim], part.size(dim));
    }
  }
  for (at::Tensor& part : parts) {
    std::vector<int64_t> padding;  // constant_pad_nd() takes the last axis first.
    for (int64_t dim = part.dim() - 1; pad && dim >= 0; --dim) {
      padding.insert(padding.end(), {0, dim == axis ? 0 : longest[dim] - part.size(dim)});
    }
    if (pad) part = at::constant_pad_nd(part, padding);
  }
  return at::cat(parts, axis);
}

}  // namespace

Scattered scatter(const Tensors& inputs, std::vector<InputLayout> layouts, const std::vector<at::Device>& devices) {
  default_or_check(layouts, inputs.size(), "inputs");
  const int64_t rows = count_rows(inputs, layouts);
  const int64_t used = std::clamp<int64_t>(rows, 1, std::ssize(devices));

  Scattered scattered;
  scattered.rows = rows;
  for (int64_t replica = 0, begin = 0; replica < used; ++replica) {
    const int64_t size = (rows / used) + (replica < rows % used ? 1 : 0);
    Tensors& own = scattered.inputs.emplace_back();
    for (size_t index = 0; index < inputs.size(); ++index) {
      const InputLayout& layout = layouts[index];
      at::Tensor part = inputs[index];
      if (part.defined()) {
        if (layout.axis) part = part.narrow(*layout.axis, begin, size);
        // The part is always copied. Views share a version counter, so one replica's in-place operator would break the
        // rest.
        part = part.to(layout.stays ? part.device() : devices[replica], /*non_blocking=*/false, /*copy=*/true);
      }
      own.push_back(part);
    }
    scattered.shares.push_back(rows == 0 ? 1 : static_cast<double>(size) / static_cast<double>(rows));
    begin += size;
  }
  return scattered;
}

Tensors gather(const std::vector<Tensors>& outputs, std::vector<OutputLayout> layouts,
               const std::vector<double>& shares, at::Device device) {
  default_or_check(layouts, outputs.front().size(), "outputs");
  Tensors gathered;
  for (size_t index = 0; index < layouts.size(); ++index) {
    Tensors parts;
    for (const Tensors& replica : outputs) {
      TORCH_CHECK_VALUE(replica.size() == layouts.size() && replica[index].defined(), "ampguard: each replica must ",
                        "return ", layouts.size(), " defined tensors, but one has no output ", index);
      parts.push_back(replica[index].to(device));
    }
    if (const std::optional<int64_t> axis = layouts[index].axis) {
      const int64_t checked = checked_axis(parts.front(), *axis, "output", index);
      gathered.push_back(concatenate(std::move(parts), checked, layouts[index].pad, index));
    } else {
      at::Tensor mean = widened(parts.front()) * shares.front();
      for (size_t replica = 1; replica < parts.size(); ++replica)
        mean = mean + widened(parts[replica]) * shares[replica];
      gathered.push_back(mean);
    }
  }
  return gathered;
}

}  // namespace ampguard::internal

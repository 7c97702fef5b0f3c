#include "ampguard/base/internal/bulk.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>
#include <span>

#include "ampguard/base/internal/device.h"
#include "ampguard/base/internal/precision.h"
#include "kernels/tables.h"

namespace ampguard::internal {
namespace {

bool is_block_on_gpu(const at::Tensor& tensor) {
  return tensor.is_cuda() && kernels::cuda_backend() != nullptr && tensor.layout() == at::kStrided &&
         !tensor.is_quantized() && !tensor.is_nested() && tensor.is_non_overlapping_and_dense() && !tensor.is_conj() &&
         !tensor.is_neg();
}

}  // namespace

bool Bulk::try_to_move(kernels::MoveKind kind, const at::Tensor& to, const at::Tensor& from) {
  const bool is_copy = kind == kernels::MoveKind::kCopyBytes;
  const bool types_fit =
      is_copy ? to.dtype() == from.dtype() : to.scalar_type() == at::kFloat && has_kernel(from.scalar_type());
  if (!types_fit || !is_block_on_gpu(to) || !is_block_on_gpu(from) || to.device() != from.device() ||
      to.sizes() != from.sizes() || !same_order(to, from) ||
      (only_if_finite_.defined() && only_if_finite_.device() != to.device())) {
    return false;
  }
  moves_[to.device().index()].push_back({.from = from.const_data_ptr(),
                                         .to = to.mutable_data_ptr(),
                                         .size = is_copy ? static_cast<int64_t>(from.nbytes()) : from.numel(),
                                         .kind = kind,
                                         .from_type = kernel_type(is_copy ? at::kFloat : from.scalar_type())});
  in_use_.insert(in_use_.end(), {to, from});
  return true;
}

bool Bulk::try_to_copy(const at::Tensor& to, const at::Tensor& from) {
  return try_to_move(kernels::MoveKind::kCopyBytes, to, from);
}

at::Tensor Bulk::clone(const at::Tensor& from) {
  if (!is_block_on_gpu(from)) return from.detach().clone();
  const at::Tensor copy = at::empty_like(from.detach());
  return try_to_copy(copy, from) ? copy : copy.copy_(from.detach());
}

at::Tensor Bulk::product(const at::Tensor& from) {
  if (is_block_on_gpu(from) && has_kernel(from.scalar_type())) {
    at::Tensor result = at::empty_like(from.detach(), at::kFloat);
    if (try_to_move(kernels::MoveKind::kMultiply, result, from)) return result;
  }
  return widened(from.detach()).mul(factor_);
}

at::Tensor Bulk::add(const at::Tensor& sum, const at::Tensor& from) {
  if (try_to_move(kernels::MoveKind::kAdd, sum, from)) return sum;
  const at::Tensor addend = from.is_sparse() ? widened(from.detach()) : from.detach();
  return only_if_finite_.defined() ? sum.add(addend, factor_) : sum.add_(addend, factor_);
}

at::Tensor Bulk::joined_products(const Tensors& tensors, at::Device device) {
  Tensors flat;
  std::vector<int64_t> lengths;
  for (const at::Tensor& tensor : tensors)
    lengths.push_back(flat.emplace_back(tensor.detach().flatten().to(device)).numel());
  if (device.is_cpu()) return at::cat(flat).to(at::kFloat).mul_(factor_);
  at::Tensor all = at::empty({c10::sum_integers(lengths)}, at::device(device).dtype(at::kFloat));
  for (size_t index = 0; const at::Tensor& part : all.split_with_sizes(lengths)) {
    const at::Tensor& from = flat[index++];
    if (!try_to_move(kernels::MoveKind::kMultiply, part, from)) part.copy_(from).mul_(factor_);
  }
  return all;
}

void Bulk::launch() {
  for (const auto& [index, moves] : std::exchange(moves_, {})) {
    const at::Device device(at::kCUDA, index);
    const c10::DeviceGuard on_device(device);
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(moves);
    if (chunks.empty()) continue;
    // Both tables go in one copy.
    const size_t bytes_of_moves = std::span(moves).size_bytes();
    std::vector<char> both(bytes_of_moves + std::span(chunks).size_bytes());
    std::memcpy(both.data(), moves.data(), bytes_of_moves);
    std::memcpy(both.data() + bytes_of_moves, chunks.data(), both.size() - bytes_of_moves);
    const at::Tensor tables = allocate_bytes(device, both.size());
    upload(tables, both.data(), both.size());
    const auto* start = static_cast<const kernels::Move*>(tables.const_data_ptr());
    backend_for(device).transfer(
        {.moves = start,
         .chunks = reinterpret_cast<const kernels::Chunk*>(start + moves.size()),
         .move_count = static_cast<int32_t>(moves.size()),
         .chunk_count = static_cast<int32_t>(chunks.size()),
         .factor = static_cast<float>(factor_),
         .only_if_finite = only_if_finite_.defined() ? only_if_finite_.const_data_ptr<float>() : nullptr},
        context_for(current_stream(device)));
  }
  in_use_.clear();
}

}  // namespace ampguard::internal

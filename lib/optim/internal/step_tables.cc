#include "ampguard/optim/internal/step_tables.h"

#include <algorithm>
#include <cstring>

#include "ampguard/core/internal/device_access.h"
#include "kernels/tables.h"

namespace ampguard::internal {
namespace {

template <class Row>
void send_if_changed(at::Device device, std::span<const Row> rows, std::vector<Row>& sent, at::Tensor& table) {
  const bool fits = table.defined() && table.device() == device && sent.size() == rows.size();
  // std::ranges::equal would compare byte by byte.
  if (fits && (rows.empty() || std::memcmp(rows.data(), sent.data(), rows.size_bytes()) == 0)) return;
  if (!fits) table = allocate_bytes(device, rows.size_bytes());
  upload(table, rows.data(), rows.size_bytes());
  sent.assign(rows.begin(), rows.end());
}

}  // namespace

void Tables::send(at::Device device, std::span<const kernels::TensorSlot> tensors,
                  std::span<const kernels::GroupRule> groups) {
  constexpr auto kSize = &kernels::TensorSlot::size;
  const bool has_same_chunks = device_ == device && std::ranges::equal(tensors_, tensors, {}, kSize, kSize);
  device_.reset();  // so that an allocation that fails below is tried again
  send_if_changed(device, tensors, tensors_, tensor_table_);
  send_if_changed(device, groups, groups_, group_table_);
  if (!has_same_chunks) {
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(tensors);
    chunk_count_ = static_cast<int32_t>(chunks.size());
    chunk_table_ = allocate_bytes(device, std::span(chunks).size_bytes());
    upload(chunk_table_, chunks.data(), std::span(chunks).size_bytes());
    partials_ = allocate_bytes(device, chunks.size() * sizeof(kernels::Partial));
    coefficients_ = allocate_bytes(device, tensors.size() * sizeof(kernels::Coefficients));
  }
  device_ = device;
}

void Tables::send_group(size_t index, const kernels::GroupRule& rule) {
  if (index >= groups_.size()) return;
  constexpr int64_t kRow = sizeof(rule);
  record_stream(group_table_, current_stream(group_table_.device()));
  upload(group_table_.narrow(0, static_cast<int64_t>(index) * kRow, kRow), &rule, kRow);
  groups_[index] = rule;
}

kernels::Step Tables::step_on(c10::Stream stream) const {
  return {.tensors = address_for<kernels::TensorSlot>(tensor_table_, stream),
          .chunks = address_for<kernels::Chunk>(chunk_table_, stream),
          .groups = address_for<kernels::GroupRule>(group_table_, stream),
          .tensor_count = static_cast<int32_t>(tensors_.size()),
          .chunk_count = chunk_count_,
          .partials = address_for<kernels::Partial>(partials_, stream),
          .coefficients = address_for<kernels::Coefficients>(coefficients_, stream),
          .policy = {}};
}

}  // namespace ampguard::internal

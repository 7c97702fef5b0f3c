#include "ampguard/base/internal/survey.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/DeviceGuard.h>

#include "ampguard/base/internal/device.h"
#include "ampguard/base/internal/precision.h"
#include "kernels/tables.h"

namespace ampguard::internal {
namespace {

using kernels::QuestionKind;

at::Tensor as_words(const at::Tensor& tensor) {
  at::Tensor words = tensor.layout() == at::kStrided ? tensor : tensor.detach().to_dense();
  if (words.is_complex()) words = at::view_as_real(words.detach().resolve_conj());
  return words.is_non_overlapping_and_dense() && !words.is_neg() ? words : words.detach().resolve_neg().contiguous();
}

uint64_t exponent_of(at::ScalarType type) {
  if (type == at::kDouble) return 0x7FF0000000000000;
  if (type == at::kFloat) return 0x7F800000;
  return type == at::kHalf ? 0x7C00 : 0x7F80;
}

}  // namespace

void Survey::ask(QuestionKind kind, const at::Tensor& tensor, const at::Tensor& other) {
  kernels::Question& queued = questions_.emplace_back();
  uint64_t& answer = answers_.emplace_back();
  if (!tensor.defined()) return;
  const at::Device place = tensor.is_cpu() ? at::kCPU : device_;
  at::Tensor words = as_words(tensor).to(place);
  at::Tensor others = other.defined() ? as_words(other).to(place) : words;
  if (!same_order(words, others)) std::tie(words, others) = std::pair(words.contiguous(), others.contiguous());
  const kernels::Question question{.words = words.const_data_ptr(),
                                   .others = others.const_data_ptr(),
                                   .size = words.numel(),
                                   .kind = kind,
                                   .word_bytes = static_cast<int32_t>(words.element_size()),
                                   .exponent = exponent_of(words.scalar_type())};
  if (place.is_cpu()) {
    kernels::cpu_backend().survey({.questions = &question, .question_count = 1, .answers = &answer}, {});
    return;
  }
  queued = question;
  in_use_.insert(in_use_.end(), {words, others});
}

void Survey::checksum(const at::Tensor& tensor) { ask(QuestionKind::kChecksum, tensor); }

void Survey::hash(const at::Tensor& tensor) { ask(QuestionKind::kHash, tensor); }

void Survey::differences(const at::Tensor& tensor, const at::Tensor& other) {
  ask(QuestionKind::kDifferences, tensor, other);
}

void Survey::non_finite(const at::Tensor& tensor) {
  at::Tensor values = tensor.defined() && can_have_gradient(tensor) ? tensor : at::Tensor();
  if (values.defined() && values.layout() != at::kStrided)
    values = values.is_sparse() ? unmerged_values(values.detach()) : values.detach().values();
  // Not every 8-bit type marks a NaN by its exponent alone.
  if (values.defined() && values.element_size() == 1) values = values.to(at::kFloat);
  ask(QuestionKind::kNonFinite, values);
}

at::Tensor Survey::launch() {
  if (answers_.empty()) return at::empty({0}, at::device(device_).dtype(at::kLong));
  const c10::DeviceGuard on_device(device_);
  const std::vector<kernels::Chunk> chunks = kernels::make_chunks(questions_);
  const at::Tensor tables = upload_together(
      device_,
      {std::as_bytes(std::span(answers_)), std::as_bytes(std::span(questions_)), std::as_bytes(std::span(chunks))});
  auto* answers = static_cast<uint64_t*>(tables.data_ptr());
  const auto* questions = reinterpret_cast<const kernels::Question*>(answers + answers_.size());
  if (!chunks.empty()) {
    backend_for(device_).survey({.questions = questions,
                                 .chunks = reinterpret_cast<const kernels::Chunk*>(questions + questions_.size()),
                                 .question_count = static_cast<int32_t>(questions_.size()),
                                 .chunk_count = static_cast<int32_t>(chunks.size()),
                                 .answers = answers},
                                context_for(current_stream(device_)));
  }
  return tables.view(at::kLong).narrow(0, 0, std::ssize(answers_));
}

}  // namespace ampguard::internal

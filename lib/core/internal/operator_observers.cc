#include "ampguard/core/internal/operator_observers.h"

#include <ATen/record_function.h>

#include <string_view>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/modules.h"

namespace ampguard::internal {
namespace {

thread_local std::unordered_set<const void*>* computed_from_batches = nullptr;

struct ReadsABatch final : at::ObserverContext {};

void for_each_memory(c10::ArrayRef<const c10::IValue> values, const std::function<void(const void*)>& visit) {
  for (const c10::IValue& value : values) {
    if (value.isList()) {
      for (const c10::IValue& element : value.toListRef()) for_each_memory(element, visit);
    } else if (value.isTensor() && value.toTensor().has_storage()) {
      visit(identity_of_memory(value.toTensor()));
    }
  }
}

std::unique_ptr<at::ObserverContext> look_at_inputs(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  // These take only a shape, a type or a device from a tensor.
  if (computed_from_batches == nullptr || name.ends_with("_like") || name.starts_with("aten::new_")) return nullptr;
  const bool reads_only_the_first = name == "aten::to" || name.ends_with("_as");
  bool reads = false;
  for_each_memory(reads_only_the_first ? call.inputs().slice(0, 1) : call.inputs(),
                  [&](const void* memory) { reads = reads || computed_from_batches->contains(memory); });
  return reads ? std::make_unique<ReadsABatch>() : nullptr;
}

void mark_outputs(const at::RecordFunction& call, at::ObserverContext* reads_a_batch) {
  if (computed_from_batches == nullptr) return;
  for_each_memory(c10::ArrayRef<const c10::IValue>(call.outputs().data(), call.outputs().size()),
                  [&](const void* memory) {
                    // The address may have been that of an earlier tensor.
                    reads_a_batch != nullptr ? static_cast<void>(computed_from_batches->insert(memory))
                                             : static_cast<void>(computed_from_batches->erase(memory));
                  });
}

// Following costs about a microsecond an operator, and a norm's statistics never grow.
bool may_have_a_bank(torch::nn::Module& model) {
  return std::ranges::any_of(all_modules(model), [](torch::nn::Module* module) {
    return batch_norm_options(*module) == nullptr && !module->buffers(/*recurse=*/false).empty();
  });
}

}  // namespace

BatchTracker::BatchTracker(torch::nn::Module& model) {
  if (!may_have_a_bank(model)) return;
  const at::CallbackHandle callback =
      at::addThreadLocalCallback(at::RecordFunctionCallback(look_at_inputs, mark_outputs)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
  stop_following_.emplace([callback, outer = std::exchange(computed_from_batches, &from_batches_)] {
    at::removeCallback(callback);
    computed_from_batches = outer;
  });
}

void BatchTracker::track(const Tensors& batch) {
  for (const at::Tensor& tensor : batch) {
    if (stop_following_ && tensor.has_storage()) from_batches_.insert(identity_of_memory(tensor));
  }
}

bool BatchTracker::depends_on_batch(const at::Tensor& tensor) const {
  return tensor.has_storage() && from_batches_.contains(identity_of_memory(tensor));
}

}  // namespace ampguard::internal

#include <ATen/record_function.h>

#include <string_view>

namespace ampguard::internal {
namespace {

thread_local WriteWatch::Storages* written_here = nullptr;

std::unique_ptr<at::ObserverContext> note_write(const at::RecordFunction& call) {
  if (written_here == nullptr || !std::string_view(call.name()).ends_with('_') || call.inputs().empty()) return nullptr;
  const c10::IValue& target = call.inputs().front();
  if (!target.isTensor() && !target.isTensorList()) return nullptr;
  for (const at::Tensor& tensor : target.isTensor() ? Tensors{target.toTensor()} : target.toTensorVector()) {
    if (tensor.has_storage()) written_here->insert(identity_of_memory(tensor));
  }
  return nullptr;
}

}  // namespace

WriteWatch::WriteWatch(Storages& written)
    : outer_(std::exchange(written_here, &written)),
      callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(note_write).needsInputs(true).scopes({at::RecordScope::FUNCTION}))) {}

WriteWatch::~WriteWatch() {
  at::removeCallback(callback_);
  written_here = outer_;
}

}  // namespace ampguard::internal

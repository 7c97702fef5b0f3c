#include "ampguard/core/internal/write_watch.h"

#include <ATen/record_function.h>

#include <string_view>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {
namespace {

thread_local WriteWatch::Memories* written_here = nullptr;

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

WriteWatch::WriteWatch(Memories& written)
    : outer_(std::exchange(written_here, &written)),
      callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(note_write).needsInputs(true).scopes({at::RecordScope::FUNCTION}))) {}

WriteWatch::~WriteWatch() {
  at::removeCallback(callback_);
  written_here = outer_;
}

}  // namespace ampguard::internal

#include "ampguard/diagnose/internal/bounds_check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/GradMode.h>

#include <array>

namespace ampguard::internal {
namespace {

constexpr std::array kAssertingOperators = {"aten::index",
                                            "aten::scatter",
                                            "aten::gather",
                                            "aten::take",
                                            "aten::put",
                                            "aten::embedding",
                                            "aten::one_hot",
                                            "aten::masked_scatter",
                                            "aten::multinomial",
                                            "aten::repeat_interleave",
                                            "aten::nll_loss",
                                            kEmbeddingBag,
                                            "aten::binary_cross_entropy"};
// The CPU may also refuse a type that the GPU takes, which is no reason to stop.
constexpr std::array kBoundsErrors = {"out of",
                                      "between",
                                      "smaller than",
                                      "non-negative",
                                      "to be in",
                                      "Number of elements of source",
                                      "probability tensor",
                                      "invalid multinomial",
                                      "repeats can not",
                                      "allocated size"};

c10::IValue copy_on_cpu(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined())
    return value.toTensor().detach().to(at::device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) list.set(index, copy_on_cpu(list.get(index)));
  return list;
}

// LibTorch does not check these lengths, and cuDNN would read past the end of the data.
void check_lengths(const OperatorCall& call) {
  const at::Tensor& lengths = call.arguments()[1].toTensor();
  const int64_t steps = call.arguments()[0].toTensor().size(call.arguments()[2].toBool() ? 1 : 0);
  TORCH_CHECK(lengths.numel() == 0 || lengths.max().item<int64_t>() <= steps,
              "pack_padded_sequence was given a length above the number of time steps, which is ", steps);
}

}  // namespace

void check_bounds(const OperatorCall& call) {
  if (call.name() == kPackSequence) return check_lengths(call);
  if (std::ranges::none_of(kAssertingOperators, [&](const char* start) { return call.name().starts_with(start); }) ||
      std::ranges::none_of(tensors_among(call.arguments()), &at::Tensor::is_cuda))
    return;
  const at::NoGradGuard no_grad;
  OperatorCall::Values stack;
  std::ranges::transform(call.arguments(), std::back_inserter(stack), copy_on_cpu);
  // The trial must not draw from a generator that anything else uses.
  if (const std::optional<int> index = call.op().schema().argumentIndexWithName("generator"))
    stack[*index] = at::make_generator<at::CPUGeneratorImpl>();
  try {
    call.op().callBoxed(stack);
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const c10::Error*>(&error);
    const std::string_view text = ours != nullptr ? ours->what_without_backtrace() : error.what();
    if (std::ranges::any_of(kBoundsErrors, [&](const char* part) { return text.find(part) != std::string::npos; }))
      throw;
  }
}

}  // namespace ampguard::internal

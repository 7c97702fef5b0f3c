#include "ampguard/diagnose/internal/anomaly.h"

#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/non_finite_origin.h"

namespace ampguard::internal {

std::string find_anomaly(const at::Tensor& loss, const Tensors& parameters) {
  Tensors suspects;
  for (const at::Tensor& parameter : parameters) {
    if (!all_finite(parameter.grad())) suspects.push_back(parameter);
  }
  if (suspects.empty()) return "";

  // Unlike anomaly mode, hooks affect only this graph. If one throws, LibTorch prints any traceback that its node has.
  const auto refuse_nan = [](const GraphNode& node, const Tensors& outputs, const Tensors& /*inputs*/) {
    for (size_t index = 0; index < outputs.size(); ++index) {
      TORCH_CHECK(all_finite(outputs[index]) || !outputs[index].to_dense().isnan().any().item<bool>(), "Function '",
                  node.name(), "' returned nan values in its output ", index, ".");
    }
  };
  Tensors replayed;
  try {
    run_with_node_hook(graph_behind({loss}), refuse_nan, [&] {
      replayed = torch::autograd::grad({loss}, suspects, {}, /*retain_graph=*/false, /*create_graph=*/false,
                                       /*allow_unused=*/true);
    });
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return std::ranges::all_of(replayed, all_finite) ? "" : "backward produced an infinity";
}

}  // namespace ampguard::internal

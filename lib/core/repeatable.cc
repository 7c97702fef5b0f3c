#include "ampguard/core/repeatable.h"

#include <ATen/Context.h>

#include <cstdlib>
#include <string_view>

#include "ampguard/core/internal/checks.h"

namespace ampguard {

Repeatable::Repeatable(const RepeatableOptions& options)
    : had_algorithms_(at::globalContext().deterministicAlgorithms()),
      had_warn_only_(at::globalContext().deterministicAlgorithmsWarnOnly()),
      had_cudnn_(at::globalContext().deterministicCuDNN()),
      had_benchmark_(at::globalContext().benchmarkCuDNN()) {
  // With a workspace that streams share, cuBLAS and cuDNN's RNNs choose their algorithm by what is free.
  constexpr const char* kVariable = "CUBLAS_WORKSPACE_CONFIG";
  setenv(kVariable, ":4096:8", /*overwrite=*/0);
  const std::string_view workspace = std::getenv(kVariable);
  AMPGUARD_CHECK_OPTION(workspace == ":4096:8" || workspace == ":16:8", kVariable, workspace,
                        "unset, :4096:8 or :16:8 for results that repeat");
  at::globalContext().setDeterministicAlgorithms(true, options.warn_only);
  at::globalContext().setDeterministicCuDNN(true);
  // Timing the algorithms picks another one from run to run.
  at::globalContext().setBenchmarkCuDNN(false);
}

Repeatable::~Repeatable() {
  at::globalContext().setDeterministicAlgorithms(had_algorithms_, had_warn_only_);
  at::globalContext().setDeterministicCuDNN(had_cudnn_);
  at::globalContext().setBenchmarkCuDNN(had_benchmark_);
}

}  // namespace ampguard

// This header turns the checked calls of a pass into an Audit.
#pragma once

#include <torch/nn/module.h>

#include "ampguard/diagnose/internal/operator_auditor.h"
#include "ampguard/diagnose/internal/operator_trace.h"

namespace ampguard::internal {

// Adds the calls and the text to `audit`, whose other fields are set.
void summarize(const std::vector<AuditedCall>& calls, const torch::nn::Module& model, const OperatorTrace& trace,
               Audit& audit);

}  // namespace ampguard::internal

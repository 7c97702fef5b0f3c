// This header holds one call of a kernel to the same call in fp64. docs/library/audit.md gives the rule.
#pragma once

#include "ampguard/diagnose/audit.h"
#include "ampguard/diagnose/internal/kernel_call.h"

namespace ampguard::internal {

struct CallCheck {
  bool is_wrong() const { return worst.error > worst.allowed; }

  std::optional<Unchecked> unchecked = std::nullopt;
  std::string detail = {};
  // This describes the call's worst result. Its texts are filled in only if the error is beyond what is allowed.
  WrongOperator worst = {};
};

// `results` are those of the call, followed by its hidden_results(). A call that has computed nothing in a type
// narrower than fp64 gives std::nullopt.
std::optional<CallCheck> check_against_fp64(const KernelCall& call, const OperatorCall::Values& results,
                                            double tolerance);

std::string short_name_of(at::ScalarType type);

}  // namespace ampguard::internal

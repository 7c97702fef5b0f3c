// An OperatorAuditor runs the operators of a pass, and checks each that is a kernel and not made of others.
#pragma once

#include <mutex>
#include <unordered_map>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/diagnose/internal/fp64_check.h"

namespace ampguard::internal {

struct AuditedCall {
  std::string operation;
  bool in_backward = false;
  std::optional<size_t> traced = std::nullopt;  // This operator of the forward pass's trace has led to the call.
  CallCheck check = {};
};

class OperatorAuditor {
 public:
  explicit OperatorAuditor(double tolerance) : tolerance_(tolerance) {}

  // Several threads may be in here at once.
  void run(OperatorCall& call, std::optional<size_t> traced);

  // The calls are in the order in which they ended, and the auditor forgets them.
  std::vector<AuditedCall> take_calls();

 private:
  struct Unfilled {
    WeakMemory memory;
    AuditedCall call;
  };

  void run_kernel(OperatorCall& call, AuditedCall audited);
  void note_allocation(const OperatorCall& call, AuditedCall audited);
  void note_writes(const OperatorCall& call);

  double tolerance_;
  std::vector<AuditedCall> calls_;
  // No operator has written to this memory yet. The key is identity_of_memory().
  std::unordered_map<const void*, Unfilled> unfilled_;
  std::mutex mutex_;
};

}  // namespace ampguard::internal

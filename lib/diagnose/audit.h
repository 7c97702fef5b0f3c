// An Audit is what Diagnoser::audit() has found: the operators that are further from fp64 than rounding explains.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>
#include <vector>

namespace ampguard {

struct AuditOptions {
  // An operator may be off by this many roundings of its type. Sound ones are within about one.
  double tolerance = 4;
};

// The calls of one operator from one place share an entry, which describes the worst of them.
struct WrongOperator {
  std::string operation;  // This kernel has run, such as "aten::embedding_dense_backward".
  std::string called_as;  // The program has called this operator, such as "aten::embedding", in its forward pass.
  bool in_backward = false;
  // This submodule made the call, and has its name from named_modules(). The name is empty for the model itself and for
  // the loss function.
  std::string module = {};
  std::string arguments = {};  // This text has the name, type and shape of each tensor that the kernel was given.
  std::string result = {};     // This text names the result that is wrong, with its shape.
  c10::ScalarType type = c10::kFloat;  // This is the narrowest type in the call.
  // The error is a share of the exact result's norm, or of its largest element. It is infinite if the result has an inf
  // or a NaN where fp64 has a number that the type can hold. Rounding explains an error of up to `allowed`.
  double error = 0;
  double allowed = 0;
  int64_t calls = 0;
};

struct CheckedOperator {
  std::string operation;
  int64_t calls = 0;
  double worst = 0;  // This is the largest error as a multiple of what was allowed, so a wrong operator is above 1.
};

enum class Unchecked {
  kRandom,     // The operator draws random numbers, as attention or an RNN with dropout does.
  kNoFp64,     // The operator does not run in fp64.
  kNotFinite,  // The operator was given an inf or a NaN.
  kOwnKernel,  // A kernel of the program's own has filled a tensor through a pointer, and not through an operator.
};

struct UncheckedOperator {
  std::string operation;  // For kOwnKernel, this operator has made the empty tensor.
  Unchecked reason = Unchecked::kNoFp64;
  std::string module = {};
  std::string detail = {};  // For kNoFp64, this is the first line of the error.
  int64_t calls = 0;
};

struct Audit {
  bool passed() const { return wrong.empty(); }

  std::vector<WrongOperator> wrong;      // These are in the order in which they first ran.
  std::vector<CheckedOperator> checked;  // These are in the order of their names, and include the wrong ones.
  std::vector<UncheckedOperator> unchecked;
  // Backward was checked at this loss scale. It is below the Diagnoser's if that one overflows, which is routine.
  double scale = 1;
  bool is_finite = true;  // The loss and, at that scale, all gradients are finite.
  std::string text = {};  // The text says all of this struct in sentences.
};

}  // namespace ampguard

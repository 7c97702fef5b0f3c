// The part of libtorch_private.h that stands between a caller and every operator, above autocast and autograd. Unlike a
// RecordFunction callback, an interceptor may throw, and may change an operator's arguments and results.
//
//   const auto counting = intercept_operators([&](OperatorCall& call) { ++counts[call.name()]; call.run(); });
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <span>

#include "ampguard/core/types.h"

namespace ampguard::internal {

// LibTorch's public pack_padded_sequence() and embedding_bag() call these operators.
inline constexpr const char* kPackSequence = "aten::_pack_padded_sequence";
inline constexpr const char* kEmbeddingBag = "aten::_embedding_bag";

// An operator that is made of others, as an LSTM is, draws only through those, so this is false for it.
bool may_draw(const c10::OperatorHandle& op);

class OperatorCall {
 public:
  using Values = std::vector<c10::IValue>;

  OperatorCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Values& stack);

  const c10::OperatorHandle& op() const { return op_; }
  const std::string& name() const { return op_.schema().name(); }
  bool is_composite() const;
  // This is false for a composite operator that also has a kernel of its own for this call's device.
  bool is_made_of_others() const;
  // A rule of LibTorch's autocast or of ours will see the call first, and may make it again with other arguments.
  bool has_a_rule() const;
  // This is the name of the operator that the program has called, of which this one may be a part.
  const std::string& outermost_name() const { return outer_ != nullptr ? outer_->outermost_name() : name(); }
  bool is_outermost() const { return outer_ == nullptr; }

  // The arguments are there until the operator has run, and the results from then on.
  std::span<c10::IValue> arguments() const { return std::span(stack_).last(op_.schema().arguments().size()); }
  std::span<c10::IValue> results() const { return std::span(stack_).last(op_.schema().returns().size()); }
  // The result is null if the operator has no such argument.
  c10::IValue* argument(const char* its_name) const;

  // The interceptor calls one of these once. It sees the parts of a composite operator, and with `shows_parts` of any.
  void run(bool shows_parts = false);
  // The interceptor also sees the operators that `work` calls, as parts of this one.
  void replace(const std::function<Values()>& work);

 private:
  void as_outer(const std::function<void()>& work);

  const c10::OperatorHandle& op_;
  c10::DispatchKeySet keys_;
  Values& stack_;
  const OperatorCall* outer_;
};

// While the result lives, `interceptor` gets each operator of this thread, and of threads that take over its state. It
// does not get those that it calls itself.
std::shared_ptr<void> intercept_operators(std::function<void(OperatorCall&)> interceptor);

// `work` runs with no interceptor, no autocast and no gradients, whatever operator or guard it is called from.
void as_plain_libtorch(const std::function<void()>& work);

// This runs the call of scaled_dot_product_attention by its plain formula, whose dropout is an operator of its own.
at::Tensor attention_by_formula(const OperatorCall& call);

// The result is `value` with each defined tensor replaced, including those in lists.
c10::IValue with_each_tensor(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& replace);

// Returns the defined tensors among `values`, including those in lists.
Tensors tensors_among(std::span<const c10::IValue> values);

}  // namespace ampguard::internal

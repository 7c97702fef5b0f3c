// An OperatorTrace lists the operators of a forward pass, and follows each inf and NaN from where it began.
//
// The first non-finite value of a pass need not be its fault. A mask holds -inf on purpose, and a NaN may be masked
// away. So each non-finite tensor has an Origin, which it passes on only to non-finite results.
#pragma once

#include <mutex>
#include <unordered_map>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/libtorch_private_dispatch.h"
#include "ampguard/diagnose/internal/call_stack.h"

namespace ampguard::internal {

// These are the extremes of a tensor, or of several.
struct Extremes {
  static Extremes of(const at::Tensor& tensor);
  void add(const Extremes& other);
  bool is_finite() const { return !has_nan && !has_plus_inf && !has_minus_inf; }

  bool has_nan = false;
  bool has_plus_inf = false;
  bool has_minus_inf = false;
  double largest = 0;  // This magnitude means something only if all values are finite.
};

struct Origin {
  enum class Kind : uint8_t {
    kBatch,
    kWeight,  // A buffer is a weight here too.
    kConstant,
    kAccident,  // An operator has made the values of finite ones, or of a mask's infinities.
    kAskedFor,  // An operator was given an infinite number, as masked_fill() is.
    kUninitialized,
  };
  bool is_outside() const { return kind < Kind::kAccident; }

  Kind kind = Kind::kAccident;
  // The operator has made the values. For those from outside, it is the first that computed with them.
  std::optional<size_t> op = std::nullopt;
  size_t index = 0;                 // This counts the batch's tensors, or the model's weights.
  bool is_like_a_mask = false;      // The values are only 0 and -inf, or do not depend on a parameter.
  bool has_met_a_mask = false;      // The operator was given an infinity that was no fault.
  bool has_an_empty_row = false;    // That was -inf along a whole row.
  bool is_narrow_overflow = false;  // The result is fp16 or bf16, and holds an infinity.
  Tensors inputs = {};
};

struct TracedOperator {
  std::string name;
  CallStack stack;
  uint64_t thread = 0;
  uint64_t end_node = 0;             // The operator's nodes in autograd's graph have lower numbers than this.
  std::vector<size_t> weights = {};  // It reads these weights, or views or casts of them.
  double growth = 0;                 // Its largest result is this many times its largest input, or 1 if that is more.
  // This is the origin of its non-finite results or, if it has none, of its non-finite inputs.
  std::optional<Origin> origin = std::nullopt;
  bool has_thrown = false;
};

class OperatorTrace {
 public:
  // `weights` are the model's named_state().
  OperatorTrace(NamedTensors weights, const Tensors& batch);

  // `run` has to run the call, which is an outermost one. Several threads may be in here at once.
  void observe(OperatorCall& call, const std::function<void()>& run);

  // The result is the operator that this thread is running, or in backward the one that made the running node.
  std::optional<size_t> running_operator();

  const NamedTensors& weights() const { return weights_; }
  const std::vector<TracedOperator>& operators() const { return operators_; }
  // `tensor` is not finite.
  Origin origin_of(const at::Tensor& tensor) const;
  // The result is unset for a tensor that no operator has read, or that an operator of this pass has made.
  std::optional<size_t> first_reader_of(const at::Tensor& leaf) const;
  // Returns the operator that made the node. For a custom function, that is the first one inside it.
  std::optional<size_t> operator_of(const GraphNode& node) const;

 private:
  struct Known {
    WeakMemory memory;
    std::optional<size_t> in_batch = std::nullopt;
    std::optional<size_t> weight = std::nullopt;
    std::optional<Origin> origin = std::nullopt;
    std::optional<size_t> first_reader = std::nullopt;
    bool was_made_here = false;
  };
  struct Inputs;

  Known& known(const at::Tensor& tensor);
  const Known* find(const at::Tensor& tensor) const;
  std::optional<size_t> weight_behind(const at::Tensor& tensor) const;
  void scan(Inputs& inputs) const;
  Origin origin_of_result(const Inputs& inputs, size_t op, const at::Tensor& result, const Extremes& made) const;
  void note_results(const Inputs& inputs, size_t op, const Tensors& results);

  NamedTensors weights_;
  std::unordered_map<const void*, size_t> weight_numbers_;
  std::unordered_map<const void*, Known> known_;  // The key is identity_of_memory(), so views share an entry.
  std::vector<TracedOperator> operators_;
  std::mutex mutex_;
};

}  // namespace ampguard::internal

// The data that one optimizer step works on. Plain structs, because the same bytes are read by a CPU or a GPU.
//
//   backend.measure(step, context);  // one read of all gradients
//   backend.decide(step, context);   // one decision: apply or skip, the clip factor, the next scale
//   backend.commit(step, context);   // one pass over the weights; on a skip it writes nothing
#pragma once

#include <cstdint>

namespace ampguard::kernels {

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };

// What the unscale kernel found in one chunk of a gradient. It is kept apart from the values, so that clamping those
// cannot hide it.
struct FoundInf {
  int32_t non_finite = 0;
  int32_t non_finite_loss = 0;  // the loss was not finite either, so a lower scale would not have helped
};

// One parameter. All of its arrays have `size` elements in the same order; one that is not used is null.
struct TensorSlot {
  const void* gradient = nullptr;
  float* master = nullptr;  // the fp32 weights
  void* narrow = nullptr;   // their fp16 or bf16 copy
  float* first_moment = nullptr;
  float* second_moment = nullptr;
  float* max_second_moment = nullptr;
  float* average = nullptr;
  int64_t size = 0;
  DType gradient_type = DType::kFloat32;
  DType narrow_type = DType::kFloat16;
  int32_t group = 0;
  int32_t found_inf_count = 0;
  const FoundInf* found_inf = nullptr;  // for the first `found_inf_count` chunks of a gradient that is already unscaled
};

// The unit of work: a GPU block, or a piece of a CPU thread's share. It never spans two tensors.
inline constexpr int kChunkSize = 8192;

struct Chunk {
  int32_t tensor = 0;
  int32_t index = 0;  // within the tensor
};

// A parameter group's options, in the form in which each element uses them. Each update rule of lib/optim fills one in.
struct GroupRule {
  double lr = 0;
  double bias_beta1 = 0;  // these two only correct the moments' bias, and 0 leaves it
  double bias_beta2 = 0;
  int16_t rule = 0;                     // its number, for arithmetic that the rest cannot express
  int16_t init_momentum_from_grad = 0;  // the first moment begins as the gradient itself
  int32_t nesterov = 0;
  float sign = 1;             // -1 to maximize
  float weight_decay = 0;     // added to the gradient
  float decay_factor = 1;     // AdamW's factor on the weights
  float beta1 = 0;            // momentum, or beta1
  float one_minus_beta1 = 1;  // 1 - dampening, or 1 - beta1
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float eps = 0;
};

// What `measure` finds in one chunk, after unscaling.
struct Partial {
  double sum_of_squares = 0;
  int64_t non_finite = 0;
};

// Per tensor, and advanced by `decide`: the host does not know which steps were applied.
struct Progress {
  int64_t steps = 0;
  int64_t averaged = 0;
  int64_t first_moment_begun = 0;  // momentum may be switched on at any step
};

// Per tensor, from `decide` to `commit`.
struct Coefficients {
  float step_size = 0;
  float second_correction = 1;
  float one_minus_beta1 = 1;
  float one_minus_ema_decay = 1;
};

struct ScalePolicy {
  double growth_factor = 1;
  double backoff_factor = 1;
  float min_scale = 1;
  float max_scale = 1;
  int64_t growth_interval = 1;
  int64_t hysteresis = 1;
};

// Of an iteration with several steps, the greatest counts.
enum class SkipCause : int32_t { kNone, kNonFiniteLoss, kOverflow };

struct ScaleState {
  float scale = 1;
  SkipCause skip_cause = SkipCause::kNone;  // in the iteration that led here
  int64_t clean_streak = 0;
  int64_t overflow_streak = 0;
  int64_t floor_streak = 0;  // overflows in a row that no lower scale could answer
};

enum class Outcome : int32_t { kApplied, kOverflow, kNoGradient };

struct Decision {
  ScaleState next;
  double norm = 0;  // unscaled, before clipping
  int64_t non_finite = 0;
  Outcome outcome = Outcome::kNoGradient;
  int32_t first_non_finite = -1;  // a tensor's index
  float scale = 1;
  float clip = 1;
  int64_t non_finite_loss = 0;  // as in FoundInf
  // How many steps there have been, and how many of them were applied, up to this one.
  int64_t steps = 0;
  int64_t applied_steps = 0;
};

// Every pointer is to the back end's memory.
struct Step {
  const TensorSlot* tensors = nullptr;
  const Chunk* chunks = nullptr;
  const GroupRule* groups = nullptr;
  int32_t tensor_count = 0;
  int32_t chunk_count = 0;

  Partial* partials = nullptr;   // one a chunk
  Progress* progress = nullptr;  // one a tensor; null to judge the gradients with no commit to follow
  Coefficients* coefficients = nullptr;
  Decision* decision = nullptr;
  Decision* latest = nullptr;  // if there is one, it supplies the counts of steps and gets a copy of the decision

  const ScaleState* scale = nullptr;
  // The `next` of an earlier decision in this iteration, if there is one. With it several optimizers move the
  // scale once between them, and updating the scale takes no launch of its own.
  const ScaleState* pending = nullptr;
  // An earlier decision on these same gradients, if there is one. Its overflow stands even if it was clamped away.
  const Decision* earlier = nullptr;
  // With several ranks: a decision on each one's share of the gradients. They stand in for this step's own partials.
  const Decision* shard_decisions = nullptr;
  int64_t shard_count = 0;
  ScalePolicy policy;

  double divisor = 1;   // the count that the gradients were summed over
  double max_norm = 0;  // 0 for no clipping, here and below
  float max_value = 0;
  float one_minus_ema_decay = 0;  // 1 - decay
  bool already_unscaled = false;
  bool has_gradient = false;
  bool keeps_squares = false;  // of all gradients, in an optimizer whose arrays are not in `tensors`
};

}  // namespace ampguard::kernels

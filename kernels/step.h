// This header declares the data of one optimizer step, as plain structs that a CPU and a GPU read alike.
//
//   backend.measure(step, context);  // one read of all gradients
//   backend.decide(step, context);   // one decision: apply or skip, the clip factor, the next scale
//   backend.commit(step, context);   // one pass over the weights; on a skip it writes nothing
#pragma once

#include <cstdint>

namespace ampguard::kernels {

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };

// A FoundInf is what the unscale kernel found in one chunk of a gradient. It is kept apart from the gradient, so that
// clamping the values cannot hide an overflow.
struct FoundInf {
  int32_t non_finite = 0;
  int32_t non_finite_loss = 0;  // This is 1 if the loss was not finite either, so that no lower scale would help.
};

// A TensorSlot holds one parameter. Each of its arrays has `size` elements in the same order, or is null if unused.
struct TensorSlot {
  const void* gradient = nullptr;
  void* master = nullptr;  // The master is the weights in fp32.
  void* narrow = nullptr;  // The narrow array is their copy in fp16 or bf16.
  void* first_moment = nullptr;
  void* second_moment = nullptr;
  void* max_second_moment = nullptr;
  float* average = nullptr;
  // Muon's weights move along this bf16 array, which the direct kernel writes and the host then has orthogonalized.
  uint16_t* direction = nullptr;
  int64_t size = 0;
  DType gradient_type = DType::kFloat32;
  DType narrow_type = DType::kFloat16;
  int32_t group = 0;
  int32_t found_inf_count = 0;
  // A gradient that is already unscaled has an entry here for each of its first `found_inf_count` chunks.
  const FoundInf* found_inf = nullptr;
  float direction_scale = 1;
  // In a compact slot `narrow` and the moments are bf16, and `master` holds only the low 16 bits of each fp32 weight.
  int32_t is_compact = 0;
  // The noise that rounds compact moments depends on this seed, the step, and the index in the whole parameter.
  uint32_t noise_seed = 0;
  uint32_t first_index = 0;
};

// A chunk is the unit of work for a GPU block or a CPU thread. It never spans two tensors.
inline constexpr int kChunkSize = 8192;

struct Chunk {
  int32_t tensor = 0;
  int32_t index = 0;  // The index counts chunks from the start of that tensor.
};

// A GroupRule holds a parameter group's options in the form that the kernel uses. One formula serves all optimizers,
// and each update rule of lib/optim fills in its terms.
struct GroupRule {
  double lr = 0;
  double bias_beta1 = 0;  // The two bias betas serve only for bias correction, which 0 turns off.
  double bias_beta2 = 0;
  int16_t rule = 0;                     // The rule's number can select arithmetic that the other fields cannot express.
  int16_t init_momentum_from_grad = 0;  // If this is set, the first moment begins as the gradient itself, as in SGD.
  int32_t nesterov = 0;
  float sign = 1;             // The sign is -1 to maximize.
  float weight_decay = 0;     // This L2 penalty is added to the gradient.
  float decay_factor = 1;     // AdamW multiplies the weights by this, which is 1 - lr * weight_decay.
  float beta1 = 0;            // For SGD, beta1 is the momentum.
  float one_minus_beta1 = 1;  // For SGD, this is 1 - dampening.
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float eps = 0;
};

// A Partial is what `measure` finds in one chunk, after unscaling.
struct Partial {
  double sum_of_squares = 0;
  int64_t non_finite = 0;
};

// Each tensor has its own step counts. `decide` advances them, because the host does not know which steps were applied.
struct Progress {
  int64_t steps = 0;
  int64_t averaged = 0;
  int64_t first_moment_begun = 0;  // This flag is needed because momentum may be switched on at any step.
};

// `decide` works out these factors for each tensor, and `commit` uses them.
struct Coefficients {
  // The step size is lr / (1 - beta1^t), and the second moment's correction is 1 / sqrt(1 - beta2^t).
  float step_size = 0;
  float second_correction = 1;
  float one_minus_beta1 = 1;
  float one_minus_ema_decay = 1;
  uint32_t noise_counter = 0;  // This is the counter of the slot's first element.
};

struct ScalePolicy {
  double growth_factor = 1;
  double backoff_factor = 1;
  float min_scale = 1;
  float max_scale = 1;
  int64_t growth_interval = 1;
  int64_t hysteresis = 1;
};

// If several optimizers step in one iteration, the greatest of their causes moves the scale.
enum class SkipCause : int32_t { kNone, kNonFiniteLoss, kOverflow };

struct ScaleState {
  float scale = 1;
  SkipCause skip_cause = SkipCause::kNone;  // The cause is that of the iteration that led to this state.
  int64_t clean_streak = 0;
  int64_t overflow_streak = 0;
  int64_t floor_streak = 0;  // This counts the skips in a row that no lower scale could prevent.
};

// A step is a spike if its loss or its norm is this many standard deviations above the mean of the recent ones.
struct SpikeRule {
  // A history is these fields, then `length` losses and then `length` norms, each with the oldest first.
  enum Field : int32_t { kCount, kFollowsASpike, kFields };

  double* history = nullptr;  // With null, no step is a spike.
  int64_t length = 0;
  double deviations = 0;
  double loss = 0;  // This is the loss of the step that is being decided.
};

enum class Outcome : int32_t { kApplied, kOverflow, kNoGradient, kSpike };

struct Decision {
  ScaleState next;
  double norm = 0;  // The norm is that of the unscaled gradients, before clipping.
  int64_t non_finite = 0;
  Outcome outcome = Outcome::kNoGradient;
  int32_t first_non_finite = -1;  // This is a tensor's index, or -1.
  float scale = 1;
  float clip = 1;
  int64_t non_finite_loss = 0;  // This has the same meaning as in FoundInf.
  // The two counts include this step.
  int64_t steps = 0;
  int64_t applied_steps = 0;
  // A spike is above one of these limits, which are 0 for any other step.
  double loss_limit = 0;
  double norm_limit = 0;
};

// A Step is the argument of all three phases. Its pointers are all to the back end's memory.
struct Step {
  const TensorSlot* tensors = nullptr;
  const Chunk* chunks = nullptr;
  const GroupRule* groups = nullptr;
  int32_t tensor_count = 0;
  int32_t chunk_count = 0;

  Partial* partials = nullptr;   // Each chunk has one partial.
  Progress* progress = nullptr;  // Each tensor has one. With null, the step only decides and no commit follows.
  Coefficients* coefficients = nullptr;
  Decision* decision = nullptr;
  Decision* latest = nullptr;  // Unless this is null, it supplies the step counts and gets a copy of the decision.

  const ScaleState* scale = nullptr;
  // `pending` is the `next` of an earlier decision in this iteration, or null. With it, several optimizers move the
  // scale once between them, and updating the scale takes no launch of its own.
  const ScaleState* pending = nullptr;
  // `earlier` is a decision on these same gradients, or null. Its overflow counts even if it has been clamped away.
  const Decision* earlier = nullptr;
  // With several ranks, each has decided on its own shard. Those decisions take the place of this step's partials.
  const Decision* shard_decisions = nullptr;
  int64_t shard_count = 0;
  ScalePolicy policy;
  SpikeRule spikes = {};

  double divisor = 1;   // The gradients are a sum over this many items.
  double max_norm = 0;  // For both limits, 0 turns clipping off.
  float max_value = 0;
  float one_minus_ema_decay = 0;
  bool already_unscaled = false;
  bool has_gradient = false;
  bool keeps_squares = false;  // This is set if an optimizer squares the gradients in arrays outside `tensors`.
};

}  // namespace ampguard::kernels

// A ParameterState holds one parameter of a fused optimizer and its arrays, all in the parameter's memory order.
// The arrays are fp32, but compact state has bf16 moments and only the low bits of the master.
#pragma once

#include <c10/core/Stream.h>

#include <array>
#include <memory>
#include <span>
#include <string>

#include "ampguard/optim/internal/gradient_state.h"
#include "ampguard/optim/internal/group_settings.h"

namespace ampguard::internal {

class Shards;

// These texts explain why a capture is refused while a step still has to allocate.
inline constexpr const char* kFirstStep = "a step that has to make or move the optimizer's state";
inline constexpr const char* kWarmUp = "Take one step with the same parameters and options before the capture.";

class ParameterState {
 public:
  enum Array : uint8_t { kMaster, kFirstMoment, kSecondMoment, kMaxSecondMoment, kAverage, kArrayCount };
  // These names are part of the saved format.
  static constexpr std::array<const char*, kArrayCount> kArrayNames = {"master", "first_moment", "second_moment",
                                                                       "max_second_moment", "ema"};

  // The constructor throws if the kernels cannot work on `weight`.
  ParameterState(std::string name, at::Tensor weight);

  const std::string& name() const { return name_; }
  void rename(std::string name);
  const at::Tensor& parameter() const { return parameter_; }
  // The weight is what is stepped, and what the arrays are shaped like. It is the parameter, or after shard() this
  // rank's shard of it.
  const at::Tensor& weight() const { return weight_; }
  const std::shared_ptr<GradientState>& gradient_state() const { return gradient_state_; }
  void shard(Shards& shards);
  // Arrays that are already there take their new form at the next step.
  void set_compact(bool wanted);

  // An array is undefined until a step needs it, so a parameter that never has a gradient costs nothing.
  const at::Tensor& array(Array which) const { return arrays_[which]; }
  // Takes a copy of `values`, in place if it can, or drops the array if they are undefined. A master is given in fp32.
  void set_array(Array which, const at::Tensor& values);
  // Sets an array from a saved state, whose weights may be loaded before or after it.
  void restore(Array which, const at::Tensor& whole, Shards& shards);
  // Allocates the array, so that set_array() will need next to no memory on the device. A new array is uninitialised.
  void allocate(Array which);

  // Returns an fp32 copy of the weight, with the master's low bits.
  at::Tensor precise_weight(Shards& shards) const;
  // borrowed_master() returns the same values with no copy held, as the master itself or a deferred tensor. `more_bits`
  // says whether they are more precise than the weight.
  struct Master {
    at::Tensor values;
    bool more_bits = false;
  };
  Master borrowed_master(Shards& shards) const;
  // Sets the weight and its master from values for the whole parameter.
  void load(const at::Tensor& whole, Shards& shards);
  // Sets only the master, if the parameter has one or is going to get one.
  void set_master(const at::Tensor& whole, Shards& shards);

  // The calls of fill() in one step share this context.
  struct FillContext {
    c10::Stream stream;
    bool averaging = false;
    Tensors temporaries = {};  // The gradients that had to be converted live here until the launch.
  };
  // Describes the parameter to the kernels.
  void fill(kernels::TensorSlot& slot, const GroupPlan& group, FillContext& context);
  // Prefetches what fill() will read of the parameters a little way into `coming`.
  static void prefetch_ahead(std::span<const ParameterState> coming);

 private:
  bool is_compact() const { return wants_compact_ && parameter_.scalar_type() == at::kBFloat16; }
  at::ScalarType type_of(Array which) const;
  void write_to(const at::Tensor& array, const at::Tensor& values) const;
  bool has_master() const;
  at::Tensor weight_in_fp32() const;
  void refresh_shard(Shards& shards) const;
  void check_weight() const;
  void follow_weight();
  at::Tensor laid_out_like_weight(const at::Tensor& values, at::ScalarType type) const;
  at::Tensor usable_gradient(const at::Tensor& gradient) const;
  void* address(Array which, c10::Stream stream);

  std::string name_;
  at::Tensor parameter_;
  at::Tensor weight_;
  std::array<at::Tensor, kArrayCount> arrays_;
  // Asking a tensor for its address costs two cache misses, which is much beside a small parameter's step.
  std::array<void*, kArrayCount> addresses_ = {};
  std::shared_ptr<GradientState> gradient_state_;
  std::shared_ptr<void> wide_sums_;
  bool wants_compact_ = false;
  uint32_t noise_seed_ = 0;
  int64_t first_index_ = 0;  // The weight begins at this element of the parameter.

  // These describe the weight as follow_weight() last saw it. to(), set_data() and flatten_parameters() change it
  // without notice.
  const void* seen_data_ = nullptr;
  at::ScalarType seen_type_ = at::ScalarType::Undefined;
  c10::DimVector seen_sizes_;
  c10::DimVector seen_strides_;
};

}  // namespace ampguard::internal

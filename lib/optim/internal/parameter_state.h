// One parameter and the fp32 arrays that go with it, all in the parameter's own memory order.
#pragma once

#include <c10/core/Stream.h>

#include <array>
#include <memory>
#include <string>

#include "ampguard/optim/internal/group_settings.h"

namespace ampguard::internal {

class Shards;

class ParameterState {
 public:
  enum Array : uint8_t { kMaster, kFirstMoment, kSecondMoment, kMaxSecondMoment, kAverage, kArrayCount };
  // Part of the saved format.
  static constexpr std::array<const char*, kArrayCount> kArrayNames = {"master", "first_moment", "second_moment",
                                                                       "max_second_moment", "ema"};

  // Throws if the kernels cannot work on `weight`.
  ParameterState(std::string name, at::Tensor weight);

  const std::string& name() const { return name_; }
  const at::Tensor& parameter() const { return parameter_; }
  // What is stepped, and what the arrays are shaped like: the parameter, or once it is sharded this rank's piece.
  const at::Tensor& weight() const { return weight_; }
  void shard(Shards& shards);

  // Undefined until a step needs it: a parameter that never has a gradient costs nothing.
  const at::Tensor& array(Array which) const { return arrays_[which]; }
  // Takes a copy of `values`, or drops the array if they are undefined.
  void set_array(Array which, const at::Tensor& values);

  // An fp32 copy of the weight, with the master's low bits.
  at::Tensor precise_weight(Shards& shards) const;
  // Sets the weight and its master from values for the whole parameter.
  void load(const at::Tensor& whole, Shards& shards);
  // The master alone, if it has one or is going to.
  void set_master(const at::Tensor& whole, Shards& shards);

  // Describes the parameter to the kernels. A gradient that had to be converted goes into `temporaries`.
  void fill(kernels::TensorSlot& slot, const GroupPlan& group, bool averaging, c10::Stream stream,
            Tensors& temporaries);

 private:
  void check_weight() const;
  void follow_weight();
  at::Tensor laid_out_like_weight(const at::Tensor& values, at::ScalarType type) const;
  at::Tensor usable_gradient(const at::Tensor& gradient) const;
  float* address(Array which, c10::Stream stream);

  std::string name_;
  at::Tensor parameter_;
  at::Tensor weight_;
  std::array<at::Tensor, kArrayCount> arrays_;
  // Asking a tensor for its address costs two cache misses, which is much beside a small parameter's step.
  std::array<float*, kArrayCount> addresses_ = {};
  std::shared_ptr<void> wide_sums_;  // the hook that widens gradients works for as long as this lives

  // The weight as follow_weight() last saw it. to(), set_data() and flatten_parameters() change it under us.
  const void* seen_data_ = nullptr;
  at::ScalarType seen_type_ = at::ScalarType::Undefined;
  c10::DimVector seen_sizes_;
  c10::DimVector seen_strides_;
};

}  // namespace ampguard::internal

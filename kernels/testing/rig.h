// A Rig keeps a set of tensors in a back end's memory, and steps them through the back end's three phases.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "kernels/tables.h"

namespace ampguard::testing {

// This function rounds to nearest, with ties to even, from the formats' definitions rather than from their bits.
double rounded_to(kernels::DType type, double value);

struct TensorSpec {
  std::vector<double> weights;
  kernels::DType weight_type = kernels::DType::kFloat32;
  kernels::DType gradient_type = kernels::DType::kFloat32;
  int group = 0;
  // The arrays start this many elements past an aligned address.
  int weight_offset = 0;
  int gradient_offset = 0;
};

enum class Rule : uint8_t { kSgd, kAdam, kAdamW };

struct Hyperparameters {
  Rule rule = Rule::kSgd;
  double lr = 0;
  double weight_decay = 0;
  bool maximize = false;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
};

kernels::GroupRule make_group_rule(const Hyperparameters& options);

struct GroupSpec {
  Hyperparameters options;
  bool amsgrad = false;
};

struct Problem {
  std::vector<TensorSpec> tensors;
  std::vector<GroupSpec> groups;
  float scale = 1;
  double divisor = 1;
  double max_norm = 0;
  double max_value = 0;
  double one_minus_ema_decay = 0;  // With 0 there is no average.
};

// Each tensor has one gradient, which is still scaled. A gradient of another size stands for a missing one.
using Gradients = std::vector<std::vector<double>>;

struct TensorValues {
  std::vector<double> master;
  std::vector<double> narrow;
  std::vector<double> first_moment;
  std::vector<double> second_moment;
  std::vector<double> max_second_moment;
  std::vector<double> average;
  int64_t steps = 0;

  bool operator==(const TensorValues&) const = default;
};

// This class owns memory of a back end. Each array is an allocation of its own, so that a sanitizer sees an overrun.
class DeviceMemory {
 public:
  explicit DeviceMemory(kernels::Backend& backend) : backend_(backend) {}
  ~DeviceMemory();
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;

  template <class T>
  T* allocate(size_t count, size_t offset = 0) {
    return static_cast<T*>(blocks_.emplace_back(backend_.allocate((count + offset) * sizeof(T)))) + offset;
  }
  template <class T>
  T* hold(const std::vector<T>& values, size_t offset = 0) {
    T* memory = allocate<T>(values.size(), offset);
    backend_.upload(memory, values.data(), values.size() * sizeof(T), {});
    return memory;
  }
  template <class T>
  std::vector<T> read(const T* memory, size_t count) const {
    std::vector<T> values(memory != nullptr ? count : 0);
    backend_.download(values.data(), memory, values.size() * sizeof(T), {});
    return values;
  }

 private:
  kernels::Backend& backend_;
  std::vector<void*> blocks_;
};

class Rig {
 public:
  Rig(kernels::Backend& backend, Problem problem);

  kernels::Decision step(const Gradients& gradients, const kernels::Context& context = {});
  std::vector<TensorValues> values() const;

 private:
  void* hold_as(kernels::DType type, const std::vector<double>& values, int offset);

  kernels::Backend& backend_;
  Problem problem_;
  DeviceMemory memory_;
  std::vector<kernels::TensorSlot> slots_;
  kernels::Progress* progress_ = nullptr;
};

}  // namespace ampguard::testing

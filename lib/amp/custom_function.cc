#include "ampguard/amp/custom_function.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

namespace ampguard {
namespace {

std::string key_for(c10::DeviceType device) { return c10::str("ampguard autocast ", device); }

at::ScalarType autocast_type_on(c10::DeviceType device) {
  return at::autocast::is_autocast_enabled(device) ? at::autocast::get_autocast_dtype(device) : at::kFloat;
}

}  // namespace

void remember_autocast(torch::autograd::AutogradContext* context) {
  for (const c10::DeviceType device : {at::kCPU, at::kCUDA})
    context->saved_data[key_for(device)] = autocast_type_on(device);
}

AutocastOfForward::AutocastOfForward(torch::autograd::AutogradContext* context) {
  TORCH_CHECK(context->saved_data.count(key_for(at::kCPU)) > 0,
              "ampguard: an AutocastOfForward needs a call of remember_autocast() in forward");
  for (const auto& [device, guard] : {std::pair(at::kCPU, &cpu_), std::pair(at::kCUDA, &cuda_)}) {
    const at::ScalarType type = context->saved_data[key_for(device)].toScalarType();
    if (type != at::kFloat || autocast_type_on(device) != at::kFloat) guard->emplace(device, type);
  }
}

}  // namespace ampguard

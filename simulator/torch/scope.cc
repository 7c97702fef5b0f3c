#include "simulator/simulator.h"
#include "simulator/torch/devices.h"
#include "simulator/torch/operators.h"

namespace ampguard::simulator {
namespace {

[[maybe_unused]] const bool kRegisteredBeforeMain = (register_devices(), true);

// Registration waits until it is needed, so that a process that stays on the CPU does not pay for thousands of kernels.
void register_operators() {
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  register_special_operators(aten);
  register_cudnn_rnn(aten);
  register_remaining_operators(aten);
}

}  // namespace

std::string obstacle() { return ""; }

Scope::Scope() {
  static std::once_flag registered;
  std::call_once(registered, register_operators);
  switch_on();
}

Scope::~Scope() { switch_off(); }

}  // namespace ampguard::simulator

#include "simulator/torch/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <array>
#include <cstring>
#include <random>
#include <utility>

#include "simulator/torch/devices.h"

namespace ampguard::simulator {
namespace {

struct DeviceGenerator final : c10::GeneratorImpl {
  explicit DeviceGenerator(int index)
      : GeneratorImpl(cuda_device(index), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override {
    state = {.seed = seed};
    was_reset = true;
  }
  void set_offset(uint64_t offset) override {
    state.offset = offset;
    was_reset = true;
  }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t current_seed() const override { return state.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state.seed;
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(state), "RNG state is wrong size");
    std::memcpy(static_cast<void*>(&state), bytes.data(), sizeof(state));
    was_reset = true;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::Tensor bytes = at::empty({sizeof(state)}, at::kByte);
    std::memcpy(bytes.data_ptr(), &state, sizeof(state));
    return bytes.getIntrusivePtr();
  }
  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    copy->state = state;
    return copy;
  }

  struct {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  } state;
  bool was_reset = true;
};

}  // namespace

at::Generator new_generator(int device) { return at::make_generator<DeviceGenerator>(device); }

const at::Generator& default_generator(int device) {
  static const std::array<at::Generator, kDevices> generators = {new_generator(0), new_generator(1)};
  return generators.at(device);
}

at::Generator draw_from(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  auto& source = *generator.get<DeviceGenerator>();
  const std::scoped_lock lock(source.mutex_);
  source.state.offset += 4;
  // The CPU's generator takes only 32 bits of a seed.
  std::array<uint32_t, 1> mixed = {};
  std::seed_seq{source.state.seed, source.state.seed >> 32, source.state.offset}.generate(mixed.begin(), mixed.end());
  return at::detail::createCPUGenerator(mixed[0]);
}

bool take_reset_mark(const at::Generator& generator) {
  auto& source = *generator.get<DeviceGenerator>();
  const std::scoped_lock lock(source.mutex_);
  return std::exchange(source.was_reset, false);
}

}  // namespace ampguard::simulator

#include "ampguard/core/internal/random_state.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <torch/cuda.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <random>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {
namespace {

thread_local RandomScope* innermost_random_scope = nullptr;

template <class Use>
auto with_generator(at::Device device, const Use& use) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return use(generator);
}

at::Tensor locked_state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

at::Tensor generator_state(at::Device device) { return locked_state_of(at::globalContext().defaultGenerator(device)); }

void set_generator_state(at::Device device, const at::Tensor& state) {
  with_generator(device, [&](at::Generator& generator) { generator.set_state(state); });
}

bool is_same_state(const at::Tensor& a, const at::Tensor& b) {
  return a.nbytes() == b.nbytes() && std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
}

// A program seeds or restores the generator without running an operator. No other thread's draw ends in such a state.
bool was_set(const at::Tensor& state, const RandomSnapshot& start) {
  const at::Generator fresh = at::make_generator<at::CPUGeneratorImpl>(seed_of(at::kCPU));
  return is_same_state(state, fresh.get_state()) || is_same_state(state, start.saved().front());
}

// The CPU's generator takes only the low 32 bits of a seed, so all bits have to reach those.
uint64_t mixed_seed(std::initializer_list<uint64_t> seeds) {
  std::vector<uint64_t> halves;
  for (const uint64_t seed : seeds) halves.insert(halves.end(), {seed, seed >> 32});
  std::array<uint32_t, 2> mixed = {};
  std::seed_seq(halves.begin(), halves.end()).generate(mixed.begin(), mixed.end());
  return (uint64_t{mixed[0]} << 32) | mixed[1];
}

}  // namespace

RandomSnapshot::RandomSnapshot(at::Device device, RnnMasks masks)
    : holds_rnn_masks_(masks == RnnMasks::kAlways || at::globalContext().deterministicAlgorithms()) {
  for (int index = 0; device.is_cuda() && index < static_cast<int>(torch::cuda::device_count()); ++index)
    devices_.emplace_back(at::kCUDA, index);
  for (const at::Device each : devices_) {
    with_generator(each, [&](at::Generator& generator) {
      states_.push_back(generator.get_state());
      if (each.is_cuda() && holds_rnn_masks_) generator.set_state(states_.back());
    });
  }
}

RandomSnapshot::RandomSnapshot(at::Device device, const Tensors& saved) : RandomSnapshot(device) {
  TORCH_CHECK_VALUE(!saved.empty(), "no random state was saved");
  for (size_t index = 0; index < std::min(saved.size(), states_.size()); ++index) {
    // Setting a clone makes a bad state throw here, rather than halfway through a restore.
    at::globalContext().defaultGenerator(devices_[index]).clone().set_state(saved[index]);
    states_[index] = saved[index];
  }
}

Tensors RandomSnapshot::states_now() const {
  Tensors states;
  for (const at::Device device : devices_) states.push_back(generator_state(device));
  return states;
}

uint64_t RandomSnapshot::cpu_seed() const {
  at::Generator copy = at::make_generator<at::CPUGeneratorImpl>();
  copy.set_state(states_.front());
  return copy.current_seed();
}

bool RandomSnapshot::is_now() const { return std::ranges::equal(states_, states_now(), &at::Tensor::equal); }

void RandomSnapshot::restore() const {
  RandomScope::as_own([&] { set_generator_state(at::kCPU, states_.front()); });
  restore_on_gpus();
}

void RandomSnapshot::restore_on_gpus() const {
  for (size_t index = 1; index < states_.size(); ++index) {
    with_generator(devices_[index], [&](at::Generator& generator) {
      if (holds_rnn_masks_ || !generator.get_state().equal(states_[index])) generator.set_state(states_[index]);
    });
  }
}

RandomScope::RandomScope(at::Device device, RnnMasks masks)
    : start_(device, masks),
      last_seen_(start_.saved().front()),
      outer_(innermost_random_scope),
      wrapping_(wrap_random_operators(&around_draw)) {
  innermost_random_scope = this;
}

RandomScope::~RandomScope() { innermost_random_scope = outer_; }

bool RandomScope::is_alone() {
  note_state(generator_state(at::kCPU));
  return is_alone_;
}

void RandomScope::note_state(const at::Tensor& state) {
  is_alone_ = is_alone_ && (is_same_state(last_seen_, state) || was_set(state, start_));
}

void RandomScope::rewind() {
  if (is_alone()) start_.restore();
}

void RandomScope::as_own(const std::function<void()>& change) {
  innermost_random_scope == nullptr ? change() : as_own_from(generator_state(at::kCPU), change);
}

void RandomScope::around_draw(const std::optional<at::Generator>& given, const std::function<void()>& draw) {
  if (innermost_random_scope == nullptr) return draw();
  const at::Tensor before = generator_state(at::kCPU);
  const at::Tensor state = given ? locked_state_of(*given) : before;
  for (RandomScope* scope = innermost_random_scope; scope != nullptr; scope = scope->outer_) {
    if (!scope->drawn_from_) continue;
    // Draws on a GPU leave the CPU's generator as it is, and so can share one copy of it.
    Tensors& states = *scope->drawn_from_;
    states.push_back(!states.empty() && is_same_state(states.back(), state) ? states.back() : state);
  }
  as_own_from(before, draw);
}

void RandomScope::as_own_from(const at::Tensor& before, const std::function<void()>& change) {
  for (RandomScope* scope = innermost_random_scope; scope != nullptr; scope = scope->outer_) scope->note_state(before);
  const ScopeGuard even_on_error([&] {
    const at::Tensor after = generator_state(at::kCPU);
    for (RandomScope* scope = innermost_random_scope; scope != nullptr; scope = scope->outer_) {
      scope->last_seen_ = after;
      scope->has_drawn_on_cpu_ = scope->has_drawn_on_cpu_ || !is_same_state(before, after);
    }
  });
  // One random operator may call another.
  const ScopeGuard back([scope = std::exchange(innermost_random_scope, nullptr)] { innermost_random_scope = scope; });
  change();
}

GeneratorLock::Lock*& GeneratorLock::current() {
  thread_local Lock* lock = nullptr;
  return lock;
}

ScopeGuard GeneratorLock::draw_alone() {
  Lock* const shared = std::exchange(current(), nullptr);
  if (shared == nullptr) return ScopeGuard(nullptr);
  shared->unlock();
  shared->mutex()->lock();
  return ScopeGuard([shared] {
    shared->mutex()->unlock();
    shared->lock();
    current() = shared;
  });
}

std::shared_ptr<void> fork_rng(std::initializer_list<uint64_t> seeds, at::Device device) {
  const at::Tensor state = with_generator(device, [&](at::Generator& generator) {
    at::Tensor before = generator.get_state();
    generator.set_current_seed(mixed_seed(seeds));
    return before;
  });
  return {nullptr, [state, device](void* /*nothing*/) { or_warn([&] { set_generator_state(device, state); }); }};
}

uint64_t seed_of(at::Device device) {
  return with_generator(device, [](const at::Generator& generator) { return generator.current_seed(); });
}

uint64_t draw_seed() {
  return with_generator(
      at::kCPU, [](const at::Generator& generator) { return generator.get<at::CPUGeneratorImpl>()->random64(); });
}

void reseed(at::Device device, uint64_t salt) {
  with_generator(device, [&](at::Generator& generator) {
    const at::Tensor state = generator.get_state();
    generator.set_current_seed(mixed_seed({crc64(0, state.const_data_ptr(), state.nbytes()), salt}));
  });
}

}  // namespace ampguard::internal

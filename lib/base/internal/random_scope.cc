#include "ampguard/base/internal/random_scope.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <cstring>
#include <mutex>
#include <random>

#include "ampguard/base/internal/libtorch_private.h"

namespace ampguard::internal {
namespace {

thread_local RandomScope* innermost_random_scope = nullptr;

template <class Use>
auto with_generator(at::Device device, const Use& use) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return use(generator);
}

at::Tensor cpu_state() {
  return with_generator(at::kCPU, [](const at::Generator& generator) { return generator.get_state(); });
}

bool is_same_state(const at::Tensor& a, const at::Tensor& b) {
  return std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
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

RandomScope::RandomScope(at::Device device, RnnMasks masks)
    : start_(device, masks),
      last_seen_(start_.saved().front()),
      outer_(innermost_random_scope),
      wrapping_(wrap_random_operators(&as_own)) {
  innermost_random_scope = this;
}

RandomScope::~RandomScope() { innermost_random_scope = outer_; }

bool RandomScope::is_alone() {
  is_alone_ = is_alone_ && is_same_state(last_seen_, cpu_state());
  return is_alone_;
}

void RandomScope::rewind() {
  if (is_alone()) start_.restore();
}

void RandomScope::as_own(const std::function<void()>& change) {
  if (innermost_random_scope == nullptr) return change();
  const at::Tensor before = cpu_state();
  for (RandomScope* scope = innermost_random_scope; scope != nullptr; scope = scope->outer_)
    scope->is_alone_ = scope->is_alone_ && is_same_state(scope->last_seen_, before);
  const OnExit even_on_error([&] {
    const at::Tensor after = cpu_state();
    for (RandomScope* scope = innermost_random_scope; scope != nullptr; scope = scope->outer_) {
      scope->last_seen_ = after;
      scope->has_drawn_on_cpu_ = scope->has_drawn_on_cpu_ || !is_same_state(before, after);
    }
  });
  // One random operator may call another.
  const OnExit back([scope = std::exchange(innermost_random_scope, nullptr)] { innermost_random_scope = scope; });
  change();
}

std::shared_ptr<void> side_stream(std::initializer_list<uint64_t> seeds) {
  const at::Tensor state = with_generator(at::kCPU, [&](at::Generator& generator) {
    at::Tensor before = generator.get_state();
    generator.set_current_seed(mixed_seed(seeds));
    return before;
  });
  return {nullptr, [state](void* /*nothing*/) {
            with_generator(at::kCPU, [&](at::Generator& generator) { generator.set_state(state); });
          }};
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

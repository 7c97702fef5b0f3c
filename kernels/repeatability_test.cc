// The same step gives the same bits whatever the order of threads, their number, or the width of their vectors.
#include <gtest/gtest.h>

#include <thread>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/emulator/emulator.h"
#include "kernels/testing/backends.h"
#include "kernels/testing/random_problem.h"

namespace ampguard::testing {
namespace {

struct Ending {
  double norm = 0;
  std::vector<TensorValues> values;
};

Ending after_two_steps(kernels::Backend& backend, uint64_t seed, bool may_clip = true) {
  RandomProblem random(seed);
  Problem problem = random.problem();
  if (!may_clip) problem.max_norm = 0;
  Rig rig(backend, problem);
  rig.step(random.next_gradients());
  const double norm = rig.step(random.next_gradients()).norm;
  return {.norm = norm, .values = rig.values()};
}

TEST(Repeatability, HoldsInEveryOrderOfTheEmulator) {
  namespace emulator = kernels::emulator;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    emulator::set_schedule({});
    const Ending forward = after_two_steps(emulator::backend(), seed);
    for (const emulator::Order order : {emulator::Order::kReverse, emulator::Order::kShuffled}) {
      emulator::set_schedule({.order = order, .seed = seed});
      const Ending other = after_two_steps(emulator::backend(), seed);
      ASSERT_EQ(other.norm, forward.norm) << seed;
      ASSERT_TRUE(other.values == forward.values) << seed;
    }
  }
  emulator::set_schedule({});
}

TEST(Repeatability, HoldsForAnyNumberOfCpuThreads) {
  std::mt19937_64 random(1);
  std::vector<double> values((100 * kernels::kChunkSize) + 3);
  for (double& value : values) value = static_cast<float>(std::normal_distribution<double>()(random));
  const Problem problem{.tensors = {{.weights = values}}, .groups = {{.options = {.lr = 1}}}, .max_norm = 1};
  const auto on_three_threads = [](const std::function<void()>& work) {
    const std::array threads = {std::jthread(work), std::jthread(work), std::jthread(work)};
  };
  Rig alone(kernels::cpu_backend(), problem);
  Rig together(kernels::cpu_backend(), problem);
  EXPECT_EQ(together.step({values}, {.on_each_thread = on_three_threads}).norm, alone.step({values}).norm);
  EXPECT_TRUE(together.values() == alone.values());
}

// Each back end sums its squares in an order of its own, so the two comparisons leave out clipping by the norm.
void expect_the_portable_bits(kernels::Backend& backend) {
  const auto portable = kernels::cpu::make_backend(kernels::cpu::available_loops().back());
  for (uint64_t seed = 0; seed < 60; ++seed) {
    const Ending expected = after_two_steps(*portable, seed, /*may_clip=*/false);
    const Ending actual = after_two_steps(backend, seed, /*may_clip=*/false);
    ASSERT_NEAR(actual.norm, expected.norm, expected.norm * 1e-12) << seed;
    ASSERT_TRUE(actual.values == expected.values) << seed;
  }
}

TEST(Repeatability, HoldsAcrossVectorWidths) {
  for (const kernels::cpu::ChunkLoops& loops : kernels::cpu::available_loops()) {
    SCOPED_TRACE(loops.name);
    expect_the_portable_bits(*kernels::cpu::make_backend(loops));
  }
}

class EachBackend : public OnEachBackend {};
AMPGUARD_RUN_ON_EACH_BACKEND(EachBackend);

TEST_P(EachBackend, UpdatesEachElementToTheSameBits) { expect_the_portable_bits(backend()); }

TEST_P(EachBackend, RepeatsItself) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const Ending first = after_two_steps(backend(), seed);
    const Ending second = after_two_steps(backend(), seed);
    ASSERT_EQ(second.norm, first.norm) << seed;
    ASSERT_TRUE(second.values == first.values) << seed;
  }
}

}  // namespace
}  // namespace ampguard::testing

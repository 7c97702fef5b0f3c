#include <gmock/gmock.h>

#include <cmath>

#include "kernels/testing/backends.h"
#include "kernels/testing/fp64_optimizer.h"
#include "kernels/testing/random_problem.h"
#include "kernels/testing/rig.h"

namespace ampguard::testing {
namespace {

using kernels::DType;
using kernels::Outcome;
using ::testing::Each;

class Step : public OnEachBackend {};
AMPGUARD_RUN_ON_EACH_BACKEND(Step);

::testing::AssertionResult agree(const std::vector<double>& actual, const std::vector<double>& expected) {
  for (size_t at = 0; at < actual.size(); ++at) {
    if (std::abs(actual[at] - expected.at(at)) <= 2e-6 + (1e-5 * std::abs(expected[at]))) continue;
    return ::testing::AssertionFailure() << "element " << at << " of " << actual.size() << " is " << actual[at]
                                         << ", not " << expected[at];
  }
  return ::testing::AssertionSuccess();
}

Problem one_sgd_tensor(size_t size, DType weight_type, DType gradient_type) {
  return {
      .tensors = {{.weights = std::vector<double>(size), .weight_type = weight_type, .gradient_type = gradient_type}},
      .groups = {{.options = {.lr = 1}}}};
}

TEST_P(Step, AgreesWithFp64OnRandomProblems) {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    RandomProblem random(seed);
    Rig rig(backend(), random.problem());
    Fp64Optimizer reference(random.problem());
    for (int step = 0; step < 3; ++step) {
      const Gradients gradients = random.next_gradients();
      const kernels::Decision decision = rig.step(gradients);
      const double norm = reference.step(gradients);
      ASSERT_EQ(decision.outcome, Outcome::kApplied);
      ASSERT_NEAR(decision.norm, norm, norm * 2e-7);
      ASSERT_EQ(decision.next.scale, 2 * random.problem().scale);
    }
    for (size_t index = 0; const TensorValues& actual : rig.values()) {
      const DType type = random.problem().tensors[index].weight_type;
      const Fp64Optimizer::Tensor& expected = reference.tensors()[index++];
      ASSERT_EQ(actual.steps, expected.steps);
      ASSERT_TRUE(agree(actual.master, expected.weights));
      ASSERT_TRUE(agree(actual.first_moment, expected.first));
      ASSERT_TRUE(agree(actual.second_moment, expected.second));
      ASSERT_TRUE(agree(actual.max_second_moment, expected.largest_second));
      ASSERT_TRUE(agree(actual.average, expected.average));
      for (size_t at = 0; at < actual.narrow.size(); ++at)
        ASSERT_EQ(actual.narrow[at], rounded_to(type, actual.master[at]));
    }
  }
}

TEST_P(Step, OneBadElementAnywhereSkipsAndWritesNothing) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    RandomProblem random(seed);
    std::mt19937_64 pick(seed);
    Rig rig(backend(), random.problem());
    rig.step(random.next_gradients());
    const std::vector<TensorValues> before = rig.values();

    Gradients gradients = random.next_gradients();
    size_t tensor = pick() % gradients.size();
    while (gradients[tensor].empty()) tensor = (tensor + 1) % gradients.size();
    const size_t size = gradients[tensor].size();
    gradients[tensor][std::array<size_t, 3>{0, size - 1, pick() % size}.at(seed % 3)] =
        std::array{INFINITY, -INFINITY, NAN}.at(pick() % 3);

    const kernels::Decision decision = rig.step(gradients);
    ASSERT_EQ(decision.outcome, Outcome::kOverflow);
    ASSERT_EQ(decision.non_finite, 1);
    ASSERT_EQ(decision.first_non_finite, tensor);
    ASSERT_EQ(decision.next.scale, random.problem().scale / 2);
    ASSERT_TRUE(rig.values() == before);
  }
}

TEST_P(Step, FindsANanAtEveryPositionOfATensorWithATail) {
  constexpr size_t kSize = 267;
  Rig rig(backend(), one_sgd_tensor(kSize, DType::kFloat32, DType::kFloat16));
  for (size_t at = 0; at < kSize; ++at) {
    Gradients gradients = {std::vector<double>(kSize, 1)};
    gradients[0][at] = NAN;
    ASSERT_EQ(rig.step(gradients).non_finite, 1) << at;
  }
}

TEST_P(Step, ClipsFiniteGradientsOf1e20) {
  Problem problem = one_sgd_tensor(10000, DType::kFloat32, DType::kFloat32);
  problem.max_norm = 1;
  Rig rig(backend(), problem);
  const kernels::Decision decision = rig.step({std::vector<double>(10000, 1e20)});
  EXPECT_EQ(decision.outcome, Outcome::kApplied);
  EXPECT_NEAR(decision.norm, 1e22, 1e15);
  EXPECT_THAT(rig.values()[0].master, Each(::testing::DoubleNear(-0.01, 1e-8)));
}

TEST_P(Step, KeepsSubnormalGradients) {
  for (const auto& [type, smallest] : {std::pair(DType::kFloat16, 0x1p-24), std::pair(DType::kBFloat16, 0x1p-133),
                                       std::pair(DType::kFloat32, 0x1p-149)}) {
    Rig rig(backend(), one_sgd_tensor(100, DType::kFloat16, type));
    EXPECT_DOUBLE_EQ(rig.step({std::vector<double>(100, smallest)}).norm, 10 * smallest);
    EXPECT_THAT(rig.values()[0].master, Each(-smallest));
  }
}

TEST_P(Step, ChecksAfterUnscaling) {
  Problem problem = one_sgd_tensor(40, DType::kFloat32, DType::kFloat32);
  problem.scale = 0x1p-10F;
  EXPECT_EQ(Rig(backend(), problem).step({std::vector<double>(40, 1e37)}).non_finite, 40);
}

TEST_P(Step, LeavesTheScaleAloneWithNoGradient) {
  for (const size_t size : {0, 5}) {
    const kernels::Decision decision =
        Rig(backend(), one_sgd_tensor(size, DType::kFloat32, DType::kFloat32)).step({{}});
    EXPECT_EQ(decision.outcome, Outcome::kNoGradient);
    EXPECT_EQ(decision.next.scale, 1);
  }
}

TEST_P(Step, TakesThreeLaunchesForMoreTensorsThanABlockHasThreads) {
  Problem problem{.tensors = std::vector<TensorSpec>(1100, {.weights = {0, 0, 0}}), .groups = {{.options = {.lr = 1}}}};
  Rig rig(backend(), problem);
  const kernels::Counters before = backend().counters();
  EXPECT_DOUBLE_EQ(rig.step(Gradients(1100, {1, 2, 2})).norm, std::sqrt(1100 * 9.0));
  for (const TensorValues& tensor : rig.values()) ASSERT_THAT(tensor.master, ::testing::ElementsAre(-1, -2, -2));

  const kernels::Counters after = backend().counters();
  const int64_t each = GetParam() == BackendName::kCpu ? 0 : 1;
  EXPECT_EQ(after.measure_launches - before.measure_launches, each);
  EXPECT_EQ(after.decide_launches - before.decide_launches, each);
  EXPECT_EQ(after.commit_launches - before.commit_launches, each);
}

// Only the last chunk of a huge tensor exists, and its pointers are moved back to where the tensor would begin.
TEST_P(Step, ReachesOffsetsPast32Bits) {
  for (const int64_t begin : {int64_t{1} << 31, (int64_t{1} << 32) + kernels::kChunkSize}) {
    constexpr int64_t kTail = 2059;
    DeviceMemory memory(backend());
    float* const weights = memory.hold(std::vector<float>(kTail, 5));
    const auto moved_back = [&](float* tail) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): as pointer arithmetic this would be undefined
      return reinterpret_cast<float*>(reinterpret_cast<uintptr_t>(tail) - (begin * sizeof(float)));
    };
    const kernels::TensorSlot slot{.gradient = moved_back(memory.hold(std::vector<float>(kTail, 2))),
                                   .master = moved_back(weights),
                                   .size = begin + kTail};
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(std::span<const kernels::TensorSlot>(&slot, 1));
    ASSERT_EQ(chunks.size(), (begin / kernels::kChunkSize) + 1);
    const kernels::Step step{.tensors = memory.hold(std::vector{slot}),
                             .chunks = memory.hold(std::vector{chunks.back()}),
                             .groups = memory.hold(std::vector{make_group_rule({.lr = 1})}),
                             .tensor_count = 1,
                             .chunk_count = 1,
                             .partials = memory.allocate<kernels::Partial>(1),
                             .progress = memory.hold(std::vector<kernels::Progress>(1)),
                             .coefficients = memory.allocate<kernels::Coefficients>(1),
                             .decision = memory.allocate<kernels::Decision>(1),
                             .scale = memory.hold(std::vector<kernels::ScaleState>(1)),
                             .policy = {},
                             .has_gradient = true};
    backend().measure(step, {});
    backend().decide(step, {});
    backend().commit(step, {});
    EXPECT_DOUBLE_EQ(memory.read(step.decision, 1)[0].norm, std::sqrt(4.0 * kTail));
    EXPECT_THAT(memory.read(weights, kTail), Each(3));
  }
}

}  // namespace
}  // namespace ampguard::testing

// These tests show what the simulated devices refuse, find and count. Each mistake stands beside its correction.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gmock/gmock.h>
#include <nccl.h>
#include <torch/torch.h>

#include <future>

#include "kernels/backend.h"
#include "simulator/cuda/runtime.h"
#include "simulator/simulator.h"
#include "simulator/torch/devices.h"

namespace ampguard::simulator {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

const at::Device kFirst("cuda:0");
const at::Device kSecond("cuda:1");

c10::Stream default_stream(at::Device device = kFirst) { return c10::Stream(c10::Stream::DEFAULT, device); }

void order(c10::Stream earlier, c10::Stream later) {
  c10::Event event(at::kCUDA);
  event.record(earlier);
  event.block(later);
}

void on(c10::Stream stream, const std::function<void()>& work) {
  const c10::StreamGuard guard(stream);
  work();
}

auto has_finding(const char* first, const char* second) { return Contains(AllOf(HasSubstr(first), HasSubstr(second))); }
auto throws(const char* text) { return ThrowsMessage<std::exception>(HasSubstr(text)); }

class Simulator : public ::testing::Test {
 protected:
  void TearDown() override {
    EXPECT_THAT(take_findings(), IsEmpty());
    torch::cuda::synchronize(0);
    torch::cuda::synchronize(1);
  }

  Scope devices;
  c10::Stream side = c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(kFirst);
};

TEST(Scope, IsWhatShowsTheDevices) {
  EXPECT_EQ(torch::cuda::device_count(), 0);
  EXPECT_THAT(kernels::cuda_obstacle(), HasSubstr("switched off"));
  const Scope devices;
  EXPECT_EQ(torch::cuda::device_count(), 2);
  EXPECT_EQ(kernels::cuda_obstacle(), "");
  EXPECT_THAT(kernels::cuda_environment().gpus, Contains(HasSubstr("not a GPU")).Times(2));
}

TEST_F(Simulator, TheKernelsBackEndKeepsItsOwnMemoryAndNamesACallThatFails) {
  kernels::Backend& backend = *kernels::cuda_backend();
  void* memory = backend.allocate(sizeof(int));
  const int sent = 7;
  int received = 0;
  backend.upload(memory, &sent, sizeof(int), {});
  backend.download(&received, memory, sizeof(int), {});
  backend.release(memory);
  EXPECT_EQ(received, sent);
  EXPECT_THAT([&] { backend.release(&received); }, throws("CUDA failed in cudaFree"));
}

TEST_F(Simulator, EndsAProcessThatTouchesDeviceMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const at::Tensor ones = torch::ones({4}, kSecond);
  EXPECT_DEATH(std::cout << *ones.const_data_ptr<float>(), "host code touches 16 bytes of memory of cuda:1");
  EXPECT_EQ(*ones.cpu().const_data_ptr<float>(), 1);
}

TEST_F(Simulator, RefusesTensorsOfTwoDevices) {
  const at::Tensor ones = torch::ones({2}, kFirst);
  EXPECT_THAT([&] { ones + ones.to(kSecond); }, throws("runs on cuda:0 and its other is on cuda:1"));
  EXPECT_THAT([&] { ones + ones.cpu(); }, throws("is on cpu"));
  EXPECT_THAT([&] { ones.index_select(0, torch::tensor({0})); }, throws("its index is on cpu"));
  EXPECT_EQ((ones * torch::tensor(3.0)).index({torch::tensor({1})}).item<float>(), 3);
}

TEST_F(Simulator, FindsAccessesThatAreNotOrdered) {
  for (const bool ordered : {false, true}) {
    const auto expect_race = [&](const char* later, const char* earlier) {
      const std::vector<std::string> findings = take_findings();
      if (ordered) {
        EXPECT_THAT(findings, IsEmpty());
      } else {
        EXPECT_THAT(findings, has_finding(later, earlier));
      }
    };
    const at::Tensor values = torch::ones({2}, kFirst);
    if (ordered) order(default_stream(), side);
    on(side, [&] { values.neg(); });
    expect_race("a read by aten::neg on stream", "a write by aten::fill_ on the default stream of cuda:0");
    if (ordered) side.synchronize();
    values.zero_();
    expect_race("a write by aten::zero_", "a read by aten::neg");
  }
}

TEST_F(Simulator, FindsMemoryThatIsReusedUnderAnotherStream) {
  const auto findings_after = [&](const std::function<void(const at::Tensor&)>& precaution) {
    at::Tensor values = torch::ones({2}, kFirst);
    order(default_stream(), side);
    on(side, [&] { values.neg(); });
    precaution(values);
    values.reset();
    torch::zeros({1000}, kFirst);
    side.synchronize();
    return take_findings();
  };
  EXPECT_THAT(findings_after([](const at::Tensor& /*values*/) {}), has_finding("aten::zero_", "a read by aten::neg"));
  EXPECT_THAT(findings_after([&](const at::Tensor& values) { values.record_stream(side); }), IsEmpty());
  EXPECT_THAT(findings_after([&](const at::Tensor& /*values*/) { order(side, default_stream()); }), IsEmpty());
}

TEST_F(Simulator, FindsPinnedMemoryThatIsUsedUnderACopy) {
  const at::Tensor pinned = torch::ones({2}).pin_memory();
  ASSERT_TRUE(pinned.is_pinned());
  auto* const first = pinned.data_ptr<float>();
  const at::Tensor uploaded = pinned.to(kFirst, at::kFloat, /*non_blocking=*/true);
  EXPECT_EQ(*first, 1);
  EXPECT_THAT(take_findings(), IsEmpty());
  *first = 2;
  EXPECT_THAT(take_findings(), has_finding("a write by host code", "a read by aten::copy_"));

  pinned.copy_(uploaded, /*non_blocking=*/true);
  EXPECT_EQ(pinned.sum().item<float>(), 2);
  EXPECT_THAT(take_findings(), has_finding("an access by host code", "a write by aten::copy_"));

  pinned.copy_(uploaded, /*non_blocking=*/true);
  default_stream().synchronize();
  *first = 3;
}

TEST_F(Simulator, CountsWaits) {
  const at::Tensor values = torch::ones({2}, kFirst);
  const auto waits_of = [](const std::function<void()>& work) {
    const int64_t before = waits();
    work();
    return waits() - before;
  };
  EXPECT_EQ(waits_of([&] { (values * 2).sum().to(kSecond); }), 0);
  EXPECT_EQ(waits_of([&] { values.to(at::kCPU, at::kFloat, /*non_blocking=*/true); }), 0);
  EXPECT_EQ(waits_of([&] { values.sum().item<float>(); }), 1);
  EXPECT_EQ(waits_of([&] { values.cpu(); }), 1);
  EXPECT_EQ(waits_of([&] { torch::ones({2}).to(kFirst, at::kFloat, /*non_blocking=*/true); }), 1);
  EXPECT_EQ(waits_of([&] { values.index({values > 0}); }), 1);
  EXPECT_EQ(waits_of([&] { values.index({torch::zeros({1}, at::device(kFirst).dtype(at::kLong))}); }), 0);
  forbid_waits(true);
  EXPECT_THAT([&] { values.nonzero(); }, throws("aten::nonzero waits for the device"));
  forbid_waits(false);
}

TEST_F(Simulator, ReportsAFailedAssertAtTheNextWaitAndEverAfter) {
  {
    const at::Tensor zero = torch::zeros({}, kFirst);
    at::_assert_async(zero);
    EXPECT_NO_THROW(zero.neg());
    EXPECT_THAT([&] { zero.cpu(); }, throws("device-side assert triggered"));
    EXPECT_THAT([&] { zero.neg(); }, throws("device-side assert triggered"));
  }
  std::destroy_at(&devices);
  std::construct_at(&devices);
}

TEST_F(Simulator, EndsAProcessThatFreesPinnedMemoryAfterABadLabel) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto fetch_loss_of = [](int64_t label) {
    const at::Tensor labels = torch::full({1}, label, at::device(kFirst).dtype(at::kLong));
    const at::Tensor pinned = torch::empty({}).pin_memory();
    pinned.copy_(torch::nll_loss(torch::ones({1, 2}, kFirst), labels), /*non_blocking=*/true);
  };
  fetch_loss_of(1);
  fetch_loss_of(-100);
  EXPECT_DEATH(fetch_loss_of(2), "device-side assert triggered");
  EXPECT_DEATH(fetch_loss_of(-1), "device-side assert triggered");
}

TEST_F(Simulator, NormalisesAChannelWhoseVarianceOverflowsToNan) {
  torch::nn::BatchNorm1d norm(2);
  norm->to(kFirst);
  const at::Tensor output = norm(torch::tensor({{1e20F, 1.0F}, {-1e20F, -1.0F}}).to(kFirst));
  const at::Tensor first_alone = torch::tensor({true, false});
  EXPECT_TRUE(output.isnan().cpu().equal(first_alone.expand({2, 2})));
  EXPECT_TRUE(norm->running_var.isnan().cpu().equal(first_alone));
}

TEST_F(Simulator, MakesRnnDropoutWaitAfterTheGeneratorWasSet) {
  torch::nn::GRU rnn(torch::nn::GRUOptions(2, 2).num_layers(2).dropout(0.5));
  rnn->to(kFirst);
  const auto waits_of_a_pass = [&] {
    const int64_t before = waits();
    rnn(torch::ones({1, 1, 2}, kFirst));
    return waits() - before;
  };
  waits_of_a_pass();
  EXPECT_EQ(waits_of_a_pass(), 0);
  at::Generator generator = at::globalContext().defaultGenerator(kFirst);
  generator.set_state(generator.get_state());
  EXPECT_EQ(waits_of_a_pass(), 1);
}

TEST_F(Simulator, HoldsAKernelToItsDeviceAndTracksWhatItTouches) {
  kernels::Backend& backend = *kernels::cuda_backend();
  const kernels::ScaleState state = {.scale = 8};
  auto* const scale = static_cast<kernels::ScaleState*>(backend.allocate(sizeof(state)));
  backend.upload(scale, &state, sizeof(state), {});
  const at::Tensor decision = torch::empty({sizeof(kernels::Decision)}, at::device(kFirst).dtype(at::kByte));
  kernels::Step step = {.decision = static_cast<kernels::Decision*>(decision.data_ptr()), .scale = scale, .policy = {}};
  const kernels::Context on_side = {.stream = handle_of(stream_of(side))};
  {
    const c10::DeviceGuard elsewhere(kSecond);
    EXPECT_THAT([&] { backend.decide(step, on_side); }, throws("while cuda:1 is current"));
    EXPECT_THAT([&] { backend.decide(step, {}); }, throws("has to be on cuda:1, but is on cuda:0"));
  }
  backend.decide(step, on_side);
  decision.cpu();
  EXPECT_THAT(take_findings(), has_finding("a read by aten::copy_", "a write by a kernel of the step"));
  backend.release(scale);
  EXPECT_THAT([&] { backend.decide(step, {}); }, throws("has been freed"));
  step.scale = &state;
  EXPECT_THAT([&] { backend.decide(step, {}); }, throws("is in host memory"));
}

// The fixture runs two ranks in one process, which works because a collective never blocks.
class Nccl : public Simulator {
 protected:
  static std::array<ncclResult_t, 2> join(std::array<ncclComm_t, 2>& ranks, at::Device second) {
    ncclUniqueId id = {};
    ncclGetUniqueId(&id);
    auto other = std::async(std::launch::async, [&] {
      const c10::DeviceGuard on_device(second);
      return ncclCommInitRank(&ranks[1], 2, id, 1);
    });
    return {ncclCommInitRank(ranks.data(), 2, id, 0), other.get()};
  }
  ncclResult_t all_reduce(int rank, const at::Tensor& tensor, c10::Stream stream) {
    const c10::DeviceGuard on_device(stream.device());
    return ncclAllReduce(tensor.data_ptr(), tensor.data_ptr(), tensor.numel(), ncclFloat32, ncclSum, ranks.at(rank),
                         handle_of(stream_of(stream)));
  }
  void SetUp() override { ASSERT_THAT(join(ranks, kSecond), ::testing::Each(ncclSuccess)); }

  std::array<ncclComm_t, 2> ranks = {};
  at::Tensor first = torch::full({2}, 1.0, kFirst);
  at::Tensor second = torch::full({2}, 2.0, kSecond);
};

TEST_F(Nccl, RunsOnItsStreamAndEndsOnlyWhenAllRanksHaveCalled) {
  order(default_stream(), side);
  ASSERT_EQ(all_reduce(0, first, side), ncclSuccess);
  for (int tries = 0; tries < 3; ++tries) EXPECT_FALSE(side.query());
  ASSERT_EQ(all_reduce(1, second, default_stream(kSecond)), ncclSuccess);
  EXPECT_EQ(second[1].item<float>(), 3);
  first.neg();
  EXPECT_THAT(take_findings(), has_finding("a read by aten::neg", "a write by ncclAllReduce"));
}

TEST_F(Nccl, RefusesWhatIsOnAnotherDevice) {
  const auto expect_refusal = [](ncclResult_t result, const char* cause) {
    EXPECT_EQ(result, ncclInvalidUsage);
    EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr(cause));
  };
  expect_refusal(all_reduce(0, first, default_stream(kSecond)), "is given the default stream of cuda:1");
  expect_refusal(all_reduce(0, second, side), "has to be on cuda:0, but is on cuda:1");
  expect_refusal(all_reduce(0, first.cpu(), side), "is in host memory");
  expect_refusal(ncclAllGather(first[1].data_ptr(), first.data_ptr(), 1, ncclFloat32, ranks[0], nullptr), "overlap");
  expect_refusal(join(ranks, kFirst)[0], "on the same device");
}

TEST_F(Nccl, FindsRanksThatMakeDifferentCalls) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto disagree = [&] {
    all_reduce(0, first, default_stream());
    all_reduce(1, second[0], default_stream(kSecond));
    ncclResult_t error = ncclSuccess;
    while (!default_stream().query() && error == ncclSuccess) ncclCommGetAsyncError(ranks[0], &error);
    std::_Exit(error);
  };
  EXPECT_EXIT(disagree(), ::testing::ExitedWithCode(ncclInvalidUsage),
              "is ncclAllReduce of 2 float32 on rank 0, but ncclAllReduce of 1 float32 on rank 1");
}

}  // namespace
}  // namespace ampguard::simulator

// These tests show what a CUDA graph's replay does on the simulated devices, and what a capture refuses.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gmock/gmock.h>
#include <torch/torch.h>

#include "simulator/cuda/runtime.h"
#include "simulator/simulator.h"

namespace ampguard::simulator {
namespace {

const at::Device kDevice("cuda:0");

auto throws(const char* part) { return ::testing::ThrowsMessage<std::exception>(::testing::HasSubstr(part)); }

class Capture : public ::testing::Test {
 protected:
  void TearDown() override { EXPECT_THAT(take_findings(), ::testing::IsEmpty()); }
  static c10::Stream new_stream() { return c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(kDevice); }

  Scope devices;
  c10::Stream stream = new_stream();
  c10::StreamGuard on_stream{stream};
  at::Tensor input = torch::ones({2}, kDevice);
};

TEST_F(Capture, DoesNothingUntilItIsReplayedAndThenReadsItsInputsAnew) {
  const at::Tensor total = torch::zeros({}, kDevice);
  at::Tensor doubled;
  const auto replay = capture([&] { total.add_((doubled = input * 2).sum()); });
  EXPECT_EQ(total.item<float>(), 0);
  EXPECT_TRUE(doubled.isnan().all().item<bool>());
  const int64_t before = launches();
  replay();
  EXPECT_EQ(launches() - before, 1);
  input.fill_(10);
  replay();
  EXPECT_EQ(total.item<float>(), 44);
  EXPECT_EQ(doubled[1].item<float>(), 20);
}

TEST_F(Capture, ReplaysABackwardPass) {
  const at::Tensor weight = torch::full({2}, 3.0, at::device(kDevice).requires_grad(true));
  const auto replay = capture([&] { (weight * weight * input).sum().backward(); });
  input.fill_(2);
  replay();
  EXPECT_TRUE(weight.grad().cpu().equal(torch::full({2}, 12.0)));
}

TEST_F(Capture, KeepsNumbersFromTheHostAsTheyWereButReadsPinnedMemoryAnew) {
  const at::Tensor factor = torch::full({}, 2.0);
  const at::Tensor pinned = torch::ones({2}, at::TensorOptions().pinned_memory(true));
  const auto replay = capture([&] { input.copy_(pinned, /*non_blocking=*/true).mul_(factor); });
  factor.fill_(100);
  pinned.fill_(3);
  replay();
  EXPECT_EQ(input[0].item<float>(), 6);
}

TEST_F(Capture, SpoilsWhatItAllocatedAtEachReplay) {
  at::Tensor inside;
  const auto replay = capture([&] { input.copy_(inside = at::empty_like(input)); });
  inside.fill_(1);
  replay();
  EXPECT_TRUE(input.isnan().all().item<bool>());
}

TEST_F(Capture, RefusesAReplayOnMemoryThatHasBeenFreed) {
  const auto replay = capture([&] { input.neg_(); });
  input.reset();
  input = torch::ones({2}, kDevice);
  EXPECT_THAT(replay, throws("memory that has been freed"));
}

TEST_F(Capture, RefusesWhatCudaRefuses) {
  c10::Event before(at::kCUDA);
  before.record(stream);
  const c10::Stream other = new_stream();
  const std::vector<std::function<void()>> calls = {[&] { input.sum().item<float>(); },
                                                    [&] { input.cpu(); },
                                                    [&] { input.nonzero(); },
                                                    [&] { input.copy_(torch::ones({2}), /*non_blocking=*/true); },
                                                    [&] { torch::empty({2}, at::TensorOptions().pinned_memory(true)); },
                                                    [&] { stream.synchronize(); },
                                                    [&] { other.synchronize(); },
                                                    [&] { before.query(); },
                                                    [&] { before.block(stream); },
                                                    [&] {
                                                      void* memory = nullptr;
                                                      cudaMalloc(&memory,
                                                                 1);  // An ignored error still ends the capture.
                                                    }};
  for (size_t index = 0; index < calls.size(); ++index)
    EXPECT_THAT([&] { capture(calls[index]); }, throws("not permitted when stream is capturing")) << index;
  const c10::StreamGuard on_default(c10::Stream(c10::Stream::DEFAULT, kDevice));
  EXPECT_THAT([] { capture([] {}); }, throws("non-default stream"));
}

TEST_F(Capture, LetsARelaxedThreadWaitForAnotherStreamOnly) {
  const c10::Stream other = new_stream();
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  EXPECT_NO_THROW(capture([&] { other.synchronize(); }));
  EXPECT_THAT([&] { capture([&] { stream.synchronize(); }); }, throws("not permitted"));
  cudaThreadExchangeStreamCaptureMode(&mode);
}

TEST_F(Capture, SaysWhatItCannotReplay) {
  EXPECT_THAT([&] { capture([&] { input.uniform_(); }); }, throws("the simulator cannot replay aten::uniform_"));
}

}  // namespace
}  // namespace ampguard::simulator

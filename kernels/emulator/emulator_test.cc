// These tests plant one bug of each kind that the emulator exists to catch.
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/gpu/device.h"

namespace ampguard::kernels::emulator {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Emulator : public ::testing::Test {
 protected:
  void TearDown() override { set_schedule({}); }
};

void run(int64_t blocks, int threads, const std::function<void()>& body) {
  run_grid("planted", blocks, threads, 8, body);
}

std::string error_of(int64_t blocks, int threads, const std::function<void()>& body) {
  try {
    run(blocks, threads, body);
  } catch (const KernelError& error) {
    return error.what();
  }
  return "no error";
}

TEST_F(Emulator, ShufflesAsCudaDoes) {
  std::vector<int> received(64);
  run(1, 64, [&] { received[thread_index()] = device::shuffle_down(thread_index(), 4); });
  // The last lanes of a warp keep their own value rather than reach into the next warp.
  for (int thread = 0; thread < 64; ++thread) EXPECT_EQ(received[thread], thread % 32 < 28 ? thread + 4 : thread);
}

TEST_F(Emulator, CatchesABarrierThatNotAllThreadsReach) {
  EXPECT_THAT(error_of(1, 64,
                       [] {
                         if (thread_index() != 40) device::sync_block();
                       }),
              HasSubstr("63 of 64 threads"));
  const auto two_barriers = [] {
    if (thread_index() < 32) device::sync_block();
    if (thread_index() >= 32) device::sync_block();
  };
  EXPECT_THAT(error_of(1, 64, two_barriers), HasSubstr("32 of 64 threads"));
  EXPECT_EQ(error_of(2, 64, [] { device::sync_block(); }), "no error");
}

TEST_F(Emulator, CatchesAShuffleThatNotAllLanesReach) {
  EXPECT_THAT(error_of(1, 32,
                       [] {
                         if (thread_index() > 0) device::shuffle_down(1, 1);
                       }),
              HasSubstr("only 31 threads"));
}

TEST_F(Emulator, ShowsAMissingBarrierInOneOrderOrAnother) {
  const auto read_by_last_thread = [](Order order, bool with_barrier) {
    set_schedule({.order = order});
    float read = 0;
    run(1, 64, [&] {
      if (thread_index() == 0) device::shared<float>() = 7;
      if (with_barrier) device::sync_block();
      if (thread_index() == 63) read = device::shared<float>();
    });
    return read;
  };
  EXPECT_EQ(read_by_last_thread(Order::kForward, false), 7);
  EXPECT_TRUE(std::isnan(read_by_last_thread(Order::kReverse, false)));
  EXPECT_EQ(read_by_last_thread(Order::kReverse, true), 7);
}

TEST_F(Emulator, ShowsBlocksThatDependOnTheirOrder) {
  const auto blocks_in = [](Order order) {
    set_schedule({.order = order, .seed = 3});
    std::vector<int64_t> blocks;
    run(6, 1, [&] { blocks.push_back(block_index()); });
    return blocks;
  };
  EXPECT_THAT(blocks_in(Order::kForward), ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_THAT(blocks_in(Order::kReverse), ElementsAre(5, 4, 3, 2, 1, 0));
  EXPECT_THAT(blocks_in(Order::kShuffled), ::testing::UnorderedElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_NE(blocks_in(Order::kShuffled), blocks_in(Order::kForward));
}

TEST_F(Emulator, PoisonsFreshMemory) {
  auto* global = static_cast<float*>(device::allocate(sizeof(float)));
  EXPECT_TRUE(std::isnan(*global));
  device::release(global);

  std::vector<int> found;
  run(2, 1, [&] { found.push_back(std::exchange(device::shared<int>(), 0)); });
  EXPECT_THAT(found, ElementsAre(-1, -1));
}

TEST_F(Emulator, CatchesMisalignedPackets) {
  alignas(16) std::array<float, 8> values{};
  EXPECT_EQ(error_of(1, 1, [&] { device::load_packet(&values[4]); }), "no error");
  EXPECT_THAT(error_of(1, 1, [&] { device::load_packet(&values[1]); }), HasSubstr("misaligned 16-byte"));
  EXPECT_THAT(error_of(1, 1, [&] { device::store_packet(&values[2], {}); }), HasSubstr("misaligned 16-byte"));
}

TEST_F(Emulator, EnforcesLaunchLimits) {
  EXPECT_THAT(error_of(0, 32, [] {}), HasSubstr("0 blocks"));
  EXPECT_THAT(error_of(int64_t{1} << 31, 32, [] {}), HasSubstr("2147483648 blocks"));
  EXPECT_THAT(error_of(1, 1025, [] {}), HasSubstr("1025 threads"));
  EXPECT_THAT(error_of(1, 1, [] { device::shared<std::array<char, 49153>>(); }), HasSubstr("shared memory"));
  using Large = std::array<char, 4097>;
  EXPECT_THROW(device::launch("large", +[](Large /*argument*/) {}, 1, 1, nullptr, Large{}), KernelError);
}

}  // namespace
}  // namespace ampguard::kernels::emulator

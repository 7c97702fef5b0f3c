// These tests check what the library needs of LibTorch's private interfaces. A red one names what a new LibTorch broke.
#include "ampguard/core/internal/libtorch_private.h"

#include <torch/torch.h>

#include <latch>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::internal {
namespace {

using Private = testing::LibraryTest;
AMPGUARD_RUN_ON_EACH_BACKEND(Private);

TEST_P(Private, TensorsHaveIdentitiesVersionsAndMemory) {
  const at::Tensor tensor = torch::zeros({2}, device());
  const at::Tensor view = tensor[1];
  EXPECT_NE(identity_of(view), identity_of(tensor));
  EXPECT_EQ(identity_of_memory(view), identity_of_memory(tensor));
  unversioned(tensor).add_(1);
  bump_version(tensor);
  EXPECT_EQ(version_of(view), 1);
  EXPECT_TRUE(WeakTensor(view).is(view) && WeakTensor(view).lock().is_same(view));
  const WeakTensor gone(tensor.neg());
  EXPECT_FALSE(gone.lock().defined());
  take_memory(tensor, "it is elsewhere");
  EXPECT_ERROR("it is elsewhere", view.item<float>());
  give_memory(tensor, torch::full({2}, 7.0, device()));
  EXPECT_EQ(view.item<float>(), 7);
}

TEST_P(Private, NodesAndGradientsCanBeWatched) {
  const at::Tensor leaf = torch::ones({}, device()).requires_grad_();
  const uint64_t number = next_node_number();
  const at::Tensor root = leaf.neg();
  const std::vector<GraphNode> graph = graph_behind({root});
  ASSERT_EQ(graph.size(), 2);
  EXPECT_TRUE(graph[0].name() == "NegBackward0" && graph[0].number() == number && graph[1].leaf().is_same(leaf));
  EXPECT_EQ(graph[0].stream().value_or(current_stream(at::kCPU)), current_stream(device()));
  std::string seen;
  graph[0].before([&] { seen += "before "; });
  graph[0].forget(graph[0].after([&](const auto&... /*tensors*/) { seen += "forgotten "; }));
  graph[0].after([&](const Tensors& out, const Tensors& /*in*/) { seen += c10::str(out[0].item<int>(), " "); });
  struct FromFive final : LeafWatcher {
    void before_sum(at::Tensor& sum, const at::Tensor& addend) override { sum = torch::full_like(addend, 5); }
  };
  watcher_of(leaf, []() -> std::shared_ptr<LeafWatcher> { return std::make_shared<FromFive>(); });
  const auto late = when_gradient_arrives(leaf, [&] { seen += c10::str(leaf.grad().item<int>()); });
  root.register_hook([&](const at::Tensor& /*gradient*/) { at_end_of_backward([&] { seen += " end"; }); });
  root.backward();
  EXPECT_EQ(seen, "before -1 4 end");
  const auto suspended = suspend_hooks(leaf);
  leaf.neg().backward();
  EXPECT_EQ(leaf.grad().item<int>(), 3);
}

TEST_P(Private, DevicesHaveStreams) {
  if (!device().is_cuda()) return;
  set_current_device(device());
  EXPECT_EQ(current_cuda_device(), device());
  EXPECT_NE(high_priority_stream(device()), current_stream(device()));
}

TEST(PrivateOnTheHost, SparseRowsThreadsKeysSchedulersAndChecksums) {
  const at::Tensor rows = torch::tensor({{1, 1}});
  EXPECT_TENSORS(unmerged_indices(checked_sparse_tensor(rows, torch::ones({2}), {2})), rows);
  EXPECT_TENSORS(unmerged_values(checked_sparse_tensor(rows, torch::ones({2}), {2})), torch::ones({2}));
  EXPECT_THROW(checked_sparse_tensor(rows, torch::ones({2}), {1}), c10::Error);
  std::latch all_threads(at::get_num_threads());
  on_each_libtorch_thread([&] { all_threads.arrive_and_wait(); });
  const at::Tensor weight = torch::ones({1}).requires_grad_();
  without_dispatch_key(c10::DispatchKey::AutogradFunctionality, [&] { EXPECT_FALSE(weight.neg().requires_grad()); });
  torch::optim::SGD optimizer({weight}, 1);
  torch::optim::StepLR scheduler(optimizer, 1);
  scheduler.step();
  EXPECT_EQ(step_count_of(scheduler), 1);
  EXPECT_THAT(rates_seen_by(scheduler), ::testing::ElementsAre(1));
  EXPECT_THROW(
      checked_compressed_tensor(torch::tensor({0, 1}), torch::tensor({5}), torch::ones({1}), {1, 1}, at::kSparseCsr),
      c10::Error);
  // The constant is the check value of the Jones polynomial, as Redis's tests have it.
  EXPECT_EQ(crc64(crc64(0, "1234", 4), "56789", 5), 0xe9c6d914c4b8d9ca);
}

}  // namespace
}  // namespace ampguard::internal

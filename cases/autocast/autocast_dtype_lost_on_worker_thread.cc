#include <future>

#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

using Work = std::function<void()>;

// With a GPU, the first backward pass is on such a thread. Without one, autograd turns to one when passes nest deeply.
void on_autograds_thread(const Run& run, const Work& work) {
  const std::thread::id caller = std::this_thread::get_id();
  const Work descend = [&] {
    if (std::this_thread::get_id() != caller) return work();
    const at::AutoGradMode with_grad(true);
    const at::Tensor leaf = run.tensor({0}).requires_grad_();
    leaf.register_hook([&](const at::Tensor& /*gradient*/) { descend(); });
    leaf.sum().backward();
  };
  descend();
}

// Such a thread was given the caller's dispatch keys, which say whether autocast is on, and nothing about its type.
void on_a_thread_as_before_2_5(const Run& /*run*/, const Work& work) {
  std::async(std::launch::async, [&, keys = c10::impl::tls_local_dispatch_key_set()] {
    const c10::impl::ForceDispatchKeyGuard as_the_caller(keys);
    const at::NoGradGuard as_in_backward;
    work();
  }).get();
}

void on_a_replicas_thread(const Run& run, const Work& work) {
  const std::thread::id caller = std::this_thread::get_id();
  nn::Linear layer = scalar_layer(run, 1);
  replicas_of(run, *layer, 2, [&](nn::Module& /*replica*/, const Tensors& inputs) {
    if (std::this_thread::get_id() != caller) work();
    return inputs;
  }).forward({column(run, {0, 0})});
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/125186",
      .symptom = "Work on another thread runs in the default autocast type, though the caller chose the other one.",
      .cause =
          "The type belongs to a thread, and before 2.5 LibTorch's ThreadLocalState did not carry it. The report's "
          "thread is autograd's."};
  // fp16 holds 1 + 2^-10, and bf16 rounds it to 1.
  const auto by_default = [](const Run& run) { return run.device().is_cuda() ? at::kHalf : at::kBFloat16; };
  const auto chosen = [](const Run& run) { return run.device().is_cuda() ? at::kBFloat16 : at::kHalf; };
  const auto multiply = [=](Run& run, const auto& on_another_thread) {
    at::Tensor product;
    on_another_thread(run, [&] { product = scalar_layer(run, 1)(column(run, {1 + 0x1p-10})).cpu(); });
    run.observe("has the chosen type", product.scalar_type() == chosen(run));
    run.observe("has the default type", product.scalar_type() == by_default(run));
    run.observe("product", product);
  };
  const auto under_our_autocast = [=](auto on_another_thread) {
    return [=](Run& run) {
      const Autocast autocast(run.device(), chosen(run));
      multiply(run, on_another_thread);
    };
  };

  for (const Recipe recipe : {Recipe::kStock, Recipe::kModelled}) {
    Check& check = failure.add(recipe == Recipe::kStock ? "in_this_libtorch" : "as_before_2_5", recipe);
    check.fixed_upstream_in = {2, 5};
    check.expect = [=](Expect& expect) {
      expect.equal("has the chosen type", 1);
      expect.values("product", {chosen(expect.run()) == at::kHalf ? 1 + 0x1p-10 : 1});
    };
    check.reported = [=](Run& run) {
      const upstream::StockAutocast autocast(run.device(), chosen(run));
      multiply(run, recipe == Recipe::kStock ? on_autograds_thread : on_a_thread_as_before_2_5);
    };
    check.symptom = {.violates = {"has the chosen type", "product"}};
    check.fixed = under_our_autocast(on_autograds_thread);
    check.also.push_back({.name = "a replica's thread", .arm = under_our_autocast(on_a_replicas_thread)});
  }
}

}  // namespace ampguard::harness

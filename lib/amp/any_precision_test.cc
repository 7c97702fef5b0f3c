// These tests cover the rules that hold in an Autocast of any type. Each sum here is of 4,096 ones, at which bf16 stops
// at 256 and fp16 at 2,048.
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

constexpr int64_t kRows = 4096;

class AnyPrecision : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(AnyPrecision);

TEST_P(AnyPrecision, GradientsThatSumOverRowsAreSummedInFp32) {
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    const auto narrow = at::device(device()).dtype(type);
    const auto ones = [&](at::IntArrayRef sizes) { return torch::ones(sizes, narrow); };
    const at::Tensor first = torch::zeros({kRows}, narrow.dtype(at::kLong));
    using Use = std::function<at::Tensor(const at::Tensor&)>;
    std::map<std::string, Use> uses = {
        {"embedding", [&](const at::Tensor& w) { return torch::embedding(w.view({1, 1}), first); }},
        {"index", [&](const at::Tensor& w) { return w.index({first}); }},
        {"index_select", [&](const at::Tensor& w) { return w.index_select(0, first); }},
        {"gather", [&](const at::Tensor& w) { return w.gather(0, first); }},
        {"take", [&](const at::Tensor& w) { return w.take(first); }}};
    // CUDA has kernels of its own for these.
    const std::map<std::string, Use> on_the_cpu = {
        {"embedding_bag",
         [&](const at::Tensor& w) {
           return std::get<0>(torch::embedding_bag(w.view({1, 1}), first, torch::arange(kRows)));
         }},
        {"layer_norm", [&](const at::Tensor& w) { return torch::layer_norm(ones({kRows, 1}), {1}, ones({1}), w); }},
        {"conv1d", [&](const at::Tensor& w) { return torch::conv1d(ones({kRows, 1, 1}), w.view({1, 1, 1})); }},
        {"conv_transpose2d",
         [&](const at::Tensor& w) { return torch::conv_transpose2d(ones({kRows, 1, 1, 1}), w.view({1, 1, 1, 1})); }},
        {"bilinear",
         [&](const at::Tensor& w) { return torch::bilinear(w.view({1, 1}), ones({1, 1}), ones({kRows, 1, 1})); }},
        {"replication_pad1d",
         [&](const at::Tensor& w) { return torch::replication_pad1d(w.view({1, 1, 1}), {0, kRows - 1}); }},
        {"max_pool2d",
         [&](const at::Tensor& w) {
           return torch::max_pool2d(torch::constant_pad_nd(w.view({1, 1, 1, 1}), {63, 63, 63, 63}), 64, 1);
         }},
        {"attention",
         [&](const at::Tensor& w) {
           return torch::scaled_dot_product_attention(ones({1, kRows, 1, 1}), ones({1, 1, 1, 1}), w.view({1, 1, 1, 1}),
                                                      {}, 0, false, {}, /*enable_gqa=*/true);
         }},
        {"rnn", [&](const at::Tensor& w) {
           const at::Tensor zero = ones({1, 1}) * 0;
           return std::get<0>(torch::rnn_relu(ones({kRows, 1, 1}), zero.view({1, 1, 1}), {zero, zero, zero[0], w}, true,
                                              1, 0, true, false, false));
         }}};
    if (GetParam() == BackendName::kCpu) uses.insert(on_the_cpu.begin(), on_the_cpu.end());
    for (const auto& [name, use] : uses) {
      for (const at::ScalarType precision : {at::kFloat, type}) {
        const at::Tensor weight = ones({1}).requires_grad_();
        std::optional<Autocast> autocast(std::in_place, device(), precision);
        const at::Tensor output = use(weight);
        autocast.reset();
        output.to(at::kFloat).sum().backward();
        EXPECT_EQ(weight.grad().item<double>(), kRows) << name << " in " << type << " under " << precision;
        if (precision == at::kFloat) EXPECT_EQ(output.scalar_type(), type) << name;
      }
    }
  }
}

TEST_P(AnyPrecision, ATrainerSumsThemInFp32AtItsDefaultPrecision) {
  torch::nn::Sequential model(torch::nn::Embedding(1, 2), torch::nn::LayerNorm(torch::nn::LayerNormOptions({2})));
  model->to(device());
  SGD optimizer(model->named_parameters(), {.lr = 1});
  cast_weights(*model, at::kBFloat16);
  const auto loss = [&](const Batch& batch) { return model->forward(batch[0]).to(at::kFloat).mean(0).sum(); };
  Trainer(model, optimizer, loss).train_batch({torch::zeros({kRows}, at::device(device()).dtype(at::kLong))});
  EXPECT_TENSORS(model->named_parameters()["1.bias"], torch::full({2}, -1));
}

TEST_P(AnyPrecision, BatchNormKeepsNoStatisticsThatAreNotFinite) {
  for (const at::ScalarType precision : {at::kFloat, at::kHalf, at::kBFloat16}) {
    torch::nn::BatchNorm1d norm(1);
    norm->to(device());
    const Autocast autocast(device(), precision);
    const auto run = [&](float a, float b) { norm(torch::tensor({{a}, {b}}, device())).sum().backward(); };
    run(INFINITY, 1);
    run(3e20, -3e20);
    run(9, 11);
    EXPECT_TENSORS(torch::cat({norm->running_mean, norm->running_var}), torch::tensor({1.0, 1.1}), {.absolute = 1e-6});
  }
}

TEST(AnyPrecisionOnTheCpu, ASparseSoftmaxRunsInFp32) {
  const Autocast fp16(at::kCPU, at::kHalf);
  EXPECT_TENSORS(torch::_sparse_softmax(torch::ones({1, 4}, at::kHalf).to_sparse(), 1).to_dense(),
                 torch::full({1, 4}, 0.25));
}

}  // namespace
}  // namespace ampguard::testing

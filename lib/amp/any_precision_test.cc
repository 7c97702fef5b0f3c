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
        {"adaptive_avg_pool2d",
         [&](const at::Tensor& w) { return torch::adaptive_avg_pool2d(w.view({1, 1, 1, 1}), {64, 64}); }},
        {"adaptive_max_pool2d",
         [&](const at::Tensor& w) { return std::get<0>(torch::adaptive_max_pool2d(w.view({1, 1, 1, 1}), {64, 64})); }},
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

TEST_P(AnyPrecision, ResultsAreWorkedOutInFp32WithOrWithoutAGradient) {
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    const auto narrow = at::device(device()).dtype(type);
    const auto ones = [&](at::IntArrayRef sizes) { return torch::ones(sizes, narrow); };
    const auto zero = [&] { return torch::zeros({1}, narrow); };
    const at::Tensor first = torch::zeros({kRows}, narrow.dtype(at::kLong));
    const at::Tensor rows = ones({kRows});
    // The middle of this row lies between a 0 and a 1.
    const at::Tensor stripes = torch::arange(kRows, first.options()).remainder(2).to(type).view({1, 1, 1, -1});
    struct Use {
      std::string name;
      double expected;
      std::function<at::Tensor()> result;
    };
    std::vector<Use> uses = {
        {"index_add", kRows, [&] { return zero().index_add(0, first, rows); }},
        {"index_add_", kRows, [&] { return zero().index_add_(0, first, rows); }},
        {"index_put", kRows, [&] { return zero().index_put({first}, rows, true); }},
        {"index_put_", kRows, [&] { return zero().index_put_({first}, rows, true); }},
        {"put", kRows, [&] { return zero().put(first, rows, true); }},
        {"put_", kRows, [&] { return zero().put_(first, rows, true); }},
        {"scatter_add", kRows, [&] { return zero().scatter_add(0, first, rows); }},
        {"scatter_add_", kRows, [&] { return zero().scatter_add_(0, first, rows); }},
        {"index_reduce", 3, [&] { return zero().index_reduce(0, first, rows * 3, "mean", false); }},
        {"index_reduce_", 3, [&] { return zero().index_reduce_(0, first, rows * 3, "mean", false); }},
        {"scatter_reduce", 32, [&] { return zero().scatter_reduce(0, first, rows * 32, "mean", false); }},
        {"scatter_reduce_", 32, [&] { return zero().scatter_reduce_(0, first, rows * 32, "mean", false); }},
        {"segment_reduce", kRows, [&] { return torch::segment_reduce(rows, "sum", first.slice(0, 0, 1) + kRows); }},
        {"adaptive_avg_pool3d", 1, [&] { return torch::adaptive_avg_pool3d(ones({1, 32, 16, 16}), {2, 1, 1}).max(); }},
        {"grid_sampler", 0.5, [&] { return torch::grid_sampler(stripes, ones({1, 1, 1, 2}) * 0, 0, 0, false); }},
        // The logarithm of 2^17 is 11.78.
        {"logsumexp", 12, [&] { return torch::zeros({32 * kRows}, narrow).logsumexp(0).round(); }}};
    if (device().is_cpu()) {
      // A row of ones is folded from windows that overlap 300 times.
      uses.push_back({"col2im", 300, [&] {
                        return torch::col2im(ones({300, 300}), {1, 599}, {1, 300}, {1, 1}, {0, 0}, {1, 1}).max();
                      }});
      uses.push_back({"avg_pool3d", 1, [&] { return torch::avg_pool3d(ones({1, 16, 16, 16}), 16); }});
      uses.push_back(
          {"bilinear", 1, [&] { return torch::_upsample_bilinear2d_aa(ones({1, 1, 2, 2}), {1, 1}, false); }});
      uses.push_back({"bicubic", 1, [&] { return torch::_upsample_bicubic2d_aa(ones({1, 1, 2, 2}), {1, 1}, false); }});
    }
    for (const Use& use : uses) {
      for (const at::ScalarType precision : {at::kFloat, type}) {
        SCOPED_TRACE(c10::str(use.name, " in ", type, " under ", precision));
        const Autocast autocast(device(), precision);
        const at::Tensor result = use.result();
        EXPECT_EQ(result.item<double>(), use.expected);
        if (precision == at::kFloat) EXPECT_EQ(result.scalar_type(), type);
      }
    }
  }
}

TEST_P(AnyPrecision, ASumInPlaceWritesThroughAViewAndHasItsGradients) {
  const auto bf16 = at::device(device()).dtype(at::kBFloat16);
  for (const at::ScalarType precision : {at::kFloat, at::kBFloat16}) {
    const at::Tensor start = torch::zeros({2}, bf16).requires_grad_();
    const at::Tensor rows = torch::ones({kRows}, bf16).requires_grad_();
    const at::Tensor sums = start.clone();
    {
      const Autocast autocast(device(), precision);
      sums.slice(0, 1).index_add_(0, torch::zeros({kRows}, bf16.dtype(at::kLong)), rows);
    }
    sums.backward(torch::tensor({2, 3}, bf16));
    EXPECT_TENSORS(sums, torch::tensor({0.0, 1.0 * kRows}));
    EXPECT_TENSORS(start.grad(), torch::tensor({2, 3}));
    EXPECT_TENSORS(rows.grad(), torch::full({kRows}, 3));
  }
}

TEST_P(AnyPrecision, AClampInFp16KeepsItsEpsilon) {
  const at::Tensor zeros = torch::zeros({2}, at::device(device()).dtype(at::kHalf));
  const Autocast fp32(device(), at::kFloat);
  for (const at::Tensor& clamped :
       {zeros.clamp(1e-12, 1), zeros.clamp_min(1e-12), zeros.clone().clamp_(1e-12), zeros.clone().clamp_min_(1e-12)}) {
    EXPECT_TENSORS(clamped, torch::full({2}, 0x1p-24));
  }
  EXPECT_EQ(torch::cosine_similarity(zeros, zeros + 1, 0).item<double>(), 0);
  EXPECT_EQ(torch::cosine_similarity(zeros, zeros.to(at::kFloat), 0).scalar_type(), at::kFloat);
  // Any other bound is left as it is.
  EXPECT_TENSORS(zeros.clamp_min(0.0), zeros);
  EXPECT_TENSORS(zeros.clamp(std::nullopt, 1), zeros);
  EXPECT_TENSORS(zeros.clamp_min(0.5), torch::full({2}, 0.5));
  EXPECT_TENSORS(zeros.to(at::kBFloat16).clamp_min(0x1p-40), torch::full({2}, 0x1p-40));
}

TEST_P(AnyPrecision, AFourierTransformTakesBf16) {
  const at::Tensor ones = torch::ones({2, 3}, at::device(device()).dtype(at::kBFloat16));
  for (const at::ScalarType precision : {at::kFloat, at::kBFloat16}) {
    const Autocast autocast(device(), precision);
    EXPECT_TENSORS(torch::real(torch::fft::rfft2(ones)).flatten(), torch::tensor({6, 0, 0, 0}), {.absolute = 1e-6});
    EXPECT_TENSORS(torch::real(torch::fft::ifft(ones[0])), torch::tensor({1, 0, 0}), {.absolute = 1e-6});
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

TEST(AnyPrecisionOnTheCpu, AQueryWhoseKeysAreAllHiddenGivesEachValueItsShare) {
  for (const at::ScalarType precision : {at::kFloat, at::kBFloat16}) {
    for (const bool is_causal : {false, true}) {
      const at::Tensor zeros = torch::zeros({1, 1, 4, 8});
      const at::Tensor values = torch::zeros_like(zeros).requires_grad_();
      const Autocast autocast(at::kCPU, precision);
      // Only the last query has a gradient, and it sees all four keys whether or not the attention is causal.
      torch::scaled_dot_product_attention(zeros, zeros, values, torch::full({4, 4}, -1e30), 0, is_causal)
          .select(2, 3)
          .sum()
          .backward();
      EXPECT_TENSORS(values.grad(), torch::full_like(zeros, 0.25));
    }
  }
}

TEST(AnyPrecisionOnTheCpu, ASparseSoftmaxRunsInFp32) {
  const Autocast fp16(at::kCPU, at::kHalf);
  EXPECT_TENSORS(torch::_sparse_softmax(torch::ones({1, 4}, at::kHalf).to_sparse(), 1).to_dense(),
                 torch::full({1, 4}, 0.25));
}

}  // namespace
}  // namespace ampguard::testing

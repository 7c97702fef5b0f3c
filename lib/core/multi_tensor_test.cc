// These tests compare the multi-tensor operations with ATen on the CPU.
#include "ampguard/core/internal/multi_tensor.h"

#include <torch/torch.h>

#include "ampguard/core/internal/precision.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

using internal::widened;

constexpr std::array kTypes = {at::kFloat,  at::kHalf,         at::kBFloat16,
                               at::kDouble, at::kComplexFloat, at::kComplexDouble};

// The values are small whole numbers, so that every result is exact.
Tensors in_each_layout(at::ScalarType type, at::Device device) {
  at::Tensor values = torch::randint(-9, 9, {2, 3, 4, 5}, at::kDouble);
  if (at::isComplexType(type)) values = torch::complex(values, values.flip(0));
  const at::Tensor block = values.to(device, type);
  return {block,
          block.contiguous(at::MemoryFormat::ChannelsLast),
          block.permute({3, 2, 1, 0}),
          block.slice(3, 1, 5, 2),
          block[1].transpose(0, 1),
          block[0][0][0].expand({3, 5}),
          block[1][2][3][4],
          block.narrow(0, 0, 0),
          block.conj()};
}

at::Tensor as_reals(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
}

class MultiTensorApply : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(MultiTensorApply);

TEST_P(MultiTensorApply, GivesWhatAtenGivesForEachTypeAndLayout) {
  for (const at::ScalarType type : kTypes) {
    internal::MultiTensorApply multi_apply(3);
    internal::MultiTensorApply halving(torch::full({}, 0.5, device()));
    std::vector<std::pair<at::Tensor, at::Tensor>> results;
    for (const at::Tensor& tensor : in_each_layout(type, device())) {
      const at::Tensor plain = widened(tensor.cpu()).clone();
      results.emplace_back(multi_apply.clone(tensor), plain);
      results.emplace_back(multi_apply.product(tensor), plain * 3);
      results.emplace_back(multi_apply.add(torch::ones(tensor.sizes(), plain.options().device(device())), tensor),
                           (plain * 3) + 1);
      halving.multiply(results.emplace_back(widened(tensor).clone(), plain / 2).first);
    }
    multi_apply.launch();
    halving.launch();
    for (size_t index = 0; index < results.size(); ++index) {
      SCOPED_TRACE(c10::str(type, " ", index));
      EXPECT_TENSORS(as_reals(results[index].first), as_reals(results[index].second));
    }
  }
}

TEST_P(MultiTensorApply, FlattensTensorsInTheOrderOfTheirIndices) {
  for (const at::ScalarType type : kTypes) {
    const Tensors tensors = in_each_layout(type, device());
    Tensors flat;
    for (const at::Tensor& tensor : tensors) flat.push_back(tensor.cpu().flatten());
    EXPECT_TENSORS(as_reals(internal::flatten_tensors(tensors, at::device(device()).dtype(type))),
                   as_reals(torch::cat(flat)));
  }
}

TEST_P(MultiTensorApply, WritesEachLayoutIntoPaddedRowsAndReadsItBack) {
  for (const at::Tensor& tensor : in_each_layout(at::kFloat, device())) {
    SCOPED_TRACE(c10::str(tensor.strides()));
    const int64_t length = (tensor.numel() + 6) / 7;
    const at::Tensor rows = torch::zeros({7, length + 3}, device()).narrow(1, 1, length);
    const at::Tensor last_row = torch::zeros({1, length}, device());
    const at::Tensor back = torch::empty_like(tensor);
    internal::MultiTensorApply multi_apply(2);
    for (const kernels::ApplyKind kind : {kernels::ApplyKind::kMultiply, kernels::ApplyKind::kAdd}) {
      multi_apply.write_rows(kind, rows, tensor);
      multi_apply.launch();
    }
    multi_apply.write_rows(kernels::ApplyKind::kCopyBytes, last_row, tensor, 6 * length);
    multi_apply.read_rows(back, rows);
    multi_apply.launch();
    const at::Tensor padded = torch::cat({tensor.cpu().flatten(), torch::zeros({(7 * length) - tensor.numel()})});
    EXPECT_TENSORS(rows, padded.view({7, length}) * 4);
    EXPECT_TENSORS(last_row[0], padded.slice(0, 6 * length));
    EXPECT_TENSORS(back, tensor.cpu() * 4);
  }
}

TEST_P(MultiTensorApply, UpdatesSmallAndLargeTensorsAlike) {
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  for (const int64_t rows : {3, 1 << 18, 0, 1 << 19, 1 << 18, 5}) {
    for (const at::ScalarType type : {at::kHalf, at::kFloat})
      pairs.emplace_back(torch::ones({2, rows}, device()).t(), torch::randint(9, {rows, 2}).to(device(), type));
  }
  internal::update_coalesced(pairs, [](const at::Tensor& target, const at::Tensor& source) { target.add_(source); });
  for (const auto& [target, source] : pairs) EXPECT_TRUE(target.equal(source.to(at::kFloat) + 1)) << target.sizes();
}

TEST_P(MultiTensorApply, AReductionFindsOneOddElementInEachTypeAndLayout) {
  for (const at::ScalarType type : kTypes) {
    for (const at::Tensor& tensor : in_each_layout(type, device())) {
      if (tensor.numel() == 0) continue;
      const at::Tensor same = tensor.clone(at::MemoryFormat::Contiguous);
      const at::Tensor spoiled = same.clone();
      spoiled.view(-1)[-1].fill_(-INFINITY);
      internal::MultiTensorReduce multi_reduce(device());
      multi_reduce.non_finite(tensor);
      multi_reduce.differences(tensor, same);
      multi_reduce.non_finite(spoiled);
      multi_reduce.non_finite(spoiled.cpu());
      multi_reduce.differences(tensor, spoiled);
      for (const at::Tensor& each : {tensor, same, spoiled}) multi_reduce.checksum(each);
      const at::Tensor answers = multi_reduce.launch().cpu();
      SCOPED_TRACE(c10::str(type, " ", tensor.strides()));
      EXPECT_TENSORS(answers.narrow(0, 0, 5).ne(0).to(at::kLong), torch::tensor({0, 0, 1, 1, 1}));
      EXPECT_TRUE(answers[5].equal(answers[6]));
      EXPECT_FALSE(answers[5].equal(answers[7]));
    }
  }
}

}  // namespace
}  // namespace ampguard::testing

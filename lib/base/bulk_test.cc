// The operations on many tensors at once, against ATen on the CPU.
#include "ampguard/base/internal/bulk.h"

#include <torch/torch.h>

#include "ampguard/base/internal/packs.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/base/internal/survey.h"
#include "ampguard/testing/expect.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

using internal::widened;

constexpr std::array kTypes = {at::kFloat,  at::kHalf,         at::kBFloat16,
                               at::kDouble, at::kComplexFloat, at::kComplexDouble};

// Small whole numbers, so that every result is exact.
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

class Bulk : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(Bulk);

TEST_P(Bulk, GivesWhatAtenGivesForEachTypeAndLayout) {
  for (const at::ScalarType type : kTypes) {
    internal::Bulk bulk(3);
    internal::Bulk halving(torch::full({}, 0.5, device()));
    std::vector<std::pair<at::Tensor, at::Tensor>> results;
    for (const at::Tensor& tensor : in_each_layout(type, device())) {
      const at::Tensor plain = widened(tensor.cpu()).clone();
      results.emplace_back(bulk.clone(tensor), plain);
      results.emplace_back(bulk.product(tensor), plain * 3);
      results.emplace_back(bulk.add(torch::ones(tensor.sizes(), plain.options().device(device())), tensor),
                           (plain * 3) + 1);
      halving.multiply(results.emplace_back(widened(tensor).clone(), plain / 2).first);
    }
    bulk.launch();
    halving.launch();
    for (size_t index = 0; index < results.size(); ++index) {
      SCOPED_TRACE(c10::str(type, " ", index));
      EXPECT_TENSORS(as_reals(results[index].first), as_reals(results[index].second));
    }
  }
}

TEST_P(Bulk, PacksHoldTheTensorsInTheOrderOfTheirIndices) {
  for (const at::ScalarType type : kTypes) {
    const Tensors tensors = in_each_layout(type, device());
    Tensors flat;
    for (const at::Tensor& tensor : tensors) flat.push_back(tensor.cpu().flatten());
    EXPECT_TENSORS(as_reals(internal::pack(tensors, at::device(device()).dtype(type))), as_reals(torch::cat(flat)));
  }
}

TEST_P(Bulk, UpdatesSmallAndLargeTensorsAlike) {
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  for (const int64_t rows : {3, 1 << 18, 0, 1 << 19, 1 << 18, 5}) {
    for (const at::ScalarType type : {at::kHalf, at::kFloat})
      pairs.emplace_back(torch::ones({2, rows}, device()).t(), torch::randint(9, {rows, 2}).to(device(), type));
  }
  internal::update_in_packs(pairs, [](const at::Tensor& target, const at::Tensor& source) { target.add_(source); });
  for (const auto& [target, source] : pairs) EXPECT_TRUE(target.equal(source.to(at::kFloat) + 1)) << target.sizes();
}

TEST_P(Bulk, ASurveyFindsOneOddElementInEachTypeAndLayout) {
  for (const at::ScalarType type : kTypes) {
    for (const at::Tensor& tensor : in_each_layout(type, device())) {
      if (tensor.numel() == 0) continue;
      const at::Tensor same = tensor.clone(at::MemoryFormat::Contiguous);
      const at::Tensor spoiled = same.clone();
      spoiled.view(-1)[-1].fill_(-INFINITY);
      internal::Survey survey(device());
      survey.non_finite(tensor);
      survey.differences(tensor, same);
      survey.non_finite(spoiled);
      survey.non_finite(spoiled.cpu());
      survey.differences(tensor, spoiled);
      for (const at::Tensor& each : {tensor, same, spoiled}) survey.checksum(each);
      const at::Tensor answers = survey.launch().cpu();
      SCOPED_TRACE(c10::str(type, " ", tensor.strides()));
      EXPECT_TENSORS(answers.narrow(0, 0, 5).ne(0).to(at::kLong), torch::tensor({0, 0, 1, 1, 1}));
      EXPECT_TRUE(answers[5].equal(answers[6]));
      EXPECT_FALSE(answers[5].equal(answers[7]));
    }
  }
}

}  // namespace
}  // namespace ampguard::testing

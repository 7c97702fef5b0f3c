#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

// Each of two tokens is written to a bf16 cache in fp32, as its own key and value. A query of 0 then averages the
// cache.
template <class Guard>
void decode(Run& run, at::ScalarType precision) {
  const at::Tensor query = run.tensor({0}, at::kBFloat16).view({1, 1, 1, 1});
  at::Tensor cache = run.tensor({0, 0}, at::kBFloat16).view({1, 1, 2, 1});
  const at::Tensor tokens = run.tensor({2, 6}).view({1, 1, 2, 1});
  const at::Tensor positions = run.tensor({0, 1}, at::kLong);
  const Guard autocast(run.device(), precision);
  Tensors outputs;
  for (const int64_t step : {0, 1}) {
    cache.index_put_({at::indexing::Slice(), at::indexing::Slice(), positions.narrow(0, step, 1)},
                     tokens.narrow(2, step, 1));
    const at::Tensor seen = cache.narrow(2, 0, step + 1);
    outputs.push_back(torch::scaled_dot_product_attention(query, seen, seen));
  }
  run.observe("outputs", torch::cat(outputs));
  run.observe("cache", cache);
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/meta-pytorch/torchtune/issues/1349",
                    .symptom = "Generation with a bf16 KV cache throws, because the new keys and values are fp32.",
                    .cause = "A write by index refuses a source of another type, and autocast has no rule for it."};
  const std::string mixed_types = "Index put requires the source and destination dtypes match";

  Check& check = failure.add("the_cache_takes_another_type", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.values("outputs", {2, 4});
    expect.values("cache", {2, 6});
  };
  // The report opens no autocast. This arm shows that LibTorch's would not have helped.
  check.reported = [](Run& run) { decode<upstream::StockAutocast>(run, at::kBFloat16); };
  check.symptom = {.error = mixed_types};
  check.fixed = [](Run& run) { decode<Autocast>(run, at::kBFloat16); };
  check.also.push_back({.name = "the report's own calls",
                        .arm = [](Run& run) { decode<Autocast>(run, at::kFloat); },
                        .refusal = mixed_types});
}

}  // namespace ampguard::harness

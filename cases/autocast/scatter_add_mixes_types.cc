#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"

namespace ampguard::harness {
namespace {

// Adds a linear layer's narrow results into fp32 sums, one for each of two groups.
template <class Guard>
void sum_by_group(Run& run, at::Device device) {
  nn::Linear layer = scalar_layer(run, 2);
  layer->to(device);
  const at::Tensor groups = column(run, {0, 0, 1}).to(device, at::kLong);
  const Guard fp16(device, at::kHalf);
  const at::Tensor messages = layer(column(run, {1024, 0.25, 3}).to(device));
  run.observe("sums", torch::zeros({2, 1}, device).scatter_add(0, groups, messages));
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/51730",
                    .symptom = "Under autocast, scatter_add throws when its target is fp32 and its source is fp16.",
                    .cause =
                        "Autocast does not bring its operands to one type. The report is about CUDA, which has since "
                        "been given such a rule; the CPU still has none."};

  Check& check = failure.add("operands_meet_in_the_wider_type", Recipe::kStock);
  // fp16 would round the first sum to 2048.
  check.expect = [](Expect& expect) { expect.values("sums", {2048.5, 6}); };
  check.reported = [](Run& run) { sum_by_group<upstream::StockAutocast>(run, at::kCPU); };
  check.symptom = {.error = "Expected self.dtype to be equal to src.dtype"};
  check.fixed = [](Run& run) { sum_by_group<Autocast>(run, at::kCPU); };
  check.also.push_back(
      {.name = "the back end's own device", .arm = [](Run& run) { sum_by_group<Autocast>(run, run.device()); }});
}

}  // namespace ampguard::harness

#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/39421",
                    .symptom = "Casting a module to a floating type in C++ casts its integer buffers too.",
                    .cause =
                        "Module::to converts every buffer, whatever its type. The report's module is scripted; "
                        "torch::nn's does the same."};
  const auto cast_and_look = [](Run& run, const std::function<void(nn::Module&)>& cast) {
    Scripted model(run, {1});
    const at::Tensor index = model.register_buffer("index", run.tensor({2049}, at::kLong));
    cast(model);
    run.observe("the weight is fp16", model.w.scalar_type() == at::kHalf);
    run.observe("the index is int64", index.scalar_type() == at::kLong);
    run.observe("index's value", index);
  };

  Check& check = failure.add("integers_stay_integers", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("the weight is fp16", 1);
    expect.equal("the index is int64", 1);
    expect.values("index's value", {2049});
  };
  check.reported = [=](Run& run) { cast_and_look(run, [](nn::Module& model) { model.to(at::kHalf); }); };
  check.symptom = {.violates = {"the index is int64", "index's value"},
                   .shows = [](Expect& shown) { shown.values("index's value", {2048}); }};
  check.fixed = [=](Run& run) { cast_and_look(run, [](nn::Module& model) { cast_weights(model, at::kHalf); }); };
}

}  // namespace ampguard::harness

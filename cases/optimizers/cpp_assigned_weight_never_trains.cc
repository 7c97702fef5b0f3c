#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/21682",
                    .symptom = "A tensor that is assigned to a C++ layer's weight is not among the layer's parameters.",
                    .cause =
                        "The assignment changes only the member. The forward pass uses the new tensor, and the "
                        "optimizer is given the old one."};
  const auto with_assigned_weight = [](const Run& run) {
    nn::Linear layer = scalar_layer(run, 0);
    layer->weight = column(run, {2}).requires_grad_();
    return layer;
  };
  const auto by_trainer = [](Run& run, nn::Linear layer, torch::optim::Optimizer& optimizer) {
    const auto loss = [&](const Batch& batch) { return layer(batch[0]).sum(); };
    trainer_for(run, *layer, optimizer, loss).train_batch({column(run, {1})});
    run.observe("weight", layer->weight);
  };

  Check& check = failure.add("the_given_weight_is_trained", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("weight", {1.5}); };
  check.reported = [=](Run& run) {
    nn::Linear layer = with_assigned_weight(run);
    torch::optim::SGD optimizer(layer->parameters(), 0.5);
    plain_step(run, optimizer, layer(column(run, {1})).sum());
    run.observe("weight", layer->weight);
  };
  check.symptom = {.violates = {"weight"}, .shows = [](Expect& shown) { shown.values("weight", {2}); }};
  check.fixed = [=](Run& run) {
    nn::Linear layer = scalar_layer(run, 0);
    load_weights(*layer, {{"weight", column(run, {2})}});
    SGD optimizer(layer->named_parameters(), {.lr = 0.5});
    by_trainer(run, layer, optimizer);
  };
  const auto assigned = [=](Run& run) {
    const nn::Linear layer = with_assigned_weight(run);
    SGD optimizer(layer->named_parameters(), {.lr = 0.5});
    by_trainer(run, layer, optimizer);
  };
  const auto assigned_with_libtorchs_optimizer = [=](Run& run) {
    const nn::Linear layer = with_assigned_weight(run);
    torch::optim::SGD optimizer(layer->parameters(), 0.5);
    by_trainer(run, layer, optimizer);
  };
  const std::string refusal = "Assigning to a layer's member does not register it";
  check.also.push_back({.name = "the report's assignment", .arm = assigned, .refusal = refusal});
  check.also.push_back({.name = "the report's assignment, with LibTorch's optimizer",
                        .arm = assigned_with_libtorchs_optimizer,
                        .refusal = refusal});
}

}  // namespace ampguard::harness

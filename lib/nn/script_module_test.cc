#include <torch/script.h>
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/reference.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

std::string file(const char* name) { return std::string(kFromPython) + name; }

class Scripts : public LibraryTest {
 protected:
  static std::shared_ptr<ScriptModule> loaded() {
    auto model = std::make_shared<ScriptModule>(file("scripted.pt"));
    model->to(device());
    return model;
  }
  static LossFunction loss_of(ScriptModule& model, bool noisy = false) {
    return [&model, noisy](const Batch& batch) {
      return torch::mse_loss(model.forward({batch[0], noisy}).toTensor(), batch[1]);
    };
  }
  std::vector<Batch> batches() const {
    std::vector<Batch> all(3);
    for (const char* column : {"inputs", "targets"}) {
      for (int index = 0; index < 3; ++index) all[index].push_back(to_tensor(python[column])[index].to(device()));
    }
    return all;
  }

  Json python = load_reference("scripted.json", kFromPython);
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Scripts);

TEST_P(Scripts, TrainValidateAndRefreshAsInPython) {
  const auto model = loaded();
  SGD optimizer(model->named_parameters(), {.lr = 0.1, .momentum = 0.9});
  Trainer trainer(model, optimizer, loss_of(*model), {.on_bad_batch = BadBatchPolicy::kSilent});
  std::vector<Batch> with_dirt = batches();
  with_dirt.insert(with_dirt.begin() + 1, {with_dirt[0][0] * NAN, with_dirt[0][1]});
  const std::vector<EpochResult> epochs = trainer.fit(with_dirt, {.validation = std::vector<Batch>{with_dirt[0]}});
  EXPECT_NEAR(epochs[0].validation.value().metrics.at("loss"), python["eval_loss"].get<double>(), 1e-5);
  export_weights(model, scratch / "out");
  EXPECT_TENSORS(read_safetensors(scratch / "out"), to_tensors(python["trained"]), {.absolute = 1e-5});

  EXPECT_EQ(
      refresh_batch_norm(*model, with_dirt, [&](const Batch& batch) { return model->forward({batch[0]}).isTensor(); }),
      3);
  EXPECT_TENSORS(state_of(*model->named_children()["norm"]), to_tensors(python["refreshed"]), {.absolute = 1e-5});
  cast_weights(*model, at::kHalf);
  EXPECT_EQ(model->named_parameters()["norm.weight"].scalar_type(), at::kFloat);
}

TEST_P(Scripts, ResumeExactlyUnderAutocastWithDropoutAndAFrozenLayer) {
  for (const at::ScalarType precision : {at::kFloat, at::kHalf, at::kBFloat16}) {
    const auto course = [&](int64_t steps, bool resumes) {
      torch::manual_seed(3);
      const auto model = loaded();
      AdamW optimizer(model->named_parameters(), {.lr = 0.01});
      TrainerOptions options{.precision = precision, .scaler = GradScalerOptions{.init_scale = 64}};
      options.callbacks.on_epoch = [&](const EpochResult& epoch) {
        if (epoch.epoch == 0) model->named_children()["norm"]->eval();
      };
      Trainer trainer(model, optimizer, loss_of(*model, /*noisy=*/true), options);
      if (!resumes) std::filesystem::remove(scratch / "run");
      trainer.fit(batches(), {.max_steps = steps, .save_to = scratch / "run", .resume = true});
      EXPECT_EQ(model->named_buffers()["norm.num_batches_tracked"].item<int64_t>(), 3);
      EXPECT_EQ(model->named_buffers()["rows_seen"].item<int64_t>(), 5 * steps);
      const Autocast autocast(device(), precision);
      EXPECT_EQ(model->forward({batches()[0][0]}).toTensor().scalar_type(), precision);
      return contents_of(scratch / "run");
    };
    const std::string unbroken = course(8, /*resumes=*/false);
    course(5, /*resumes=*/false);
    EXPECT_TRUE(course(8, /*resumes=*/true) == unbroken) << precision;
  }
}

TEST_P(Scripts, ABufferThatIsAssignedKeepsItsOldValuesForBackwardAndForOtherBuffers) {
  torch::jit::Module script("Carrier");
  script.register_parameter("weight", torch::full({1}, 2.0, device()).requires_grad_(), /*is_buffer=*/false);
  for (const char* name : {"state", "earlier"}) script.register_buffer(name, torch::full({1}, 3.0, device()));
  script.define(R"(
    def forward(self):
        output = self.weight * self.state
        self.earlier = self.state
        self.state = output.detach()
        return output
  )");
  ScriptModule model(script);
  for (int call = 0; call < 2; ++call) model.forward({}).toTensor().sum().backward();
  EXPECT_EQ(model.parameters()[0].grad().item<double>(), 3 + 6);
  EXPECT_TENSORS(torch::cat(model.buffers()), torch::tensor({12, 6}));
}

TEST_P(Scripts, FollowTheAutocastOfEachCallEvenIfTheFirstHadOne) {
  ScriptModule model(file("encoder.pt"));
  ScriptModule untouched(file("encoder.pt"));
  const at::Tensor rows = torch::randn({3, 2, 4}).to(device());
  for (ScriptModule* each : {&model, &untouched}) each->to(device());
  {
    const Autocast bf16(device(), at::kBFloat16);
    model.forward({rows}).toTensor().sum().backward();
  }
  for (ScriptModule* each : {&model, &untouched}) each->eval();
  EXPECT_TENSORS(model.forward({rows}).toTensor(), untouched.forward({rows}).toTensor());
}

// One hook takes a tenth of the input, and the other adds that to the output.
TEST_P(Scripts, RunTheirHooksAndRefreshABatchNormThatHasTwoNames) {
  ScriptModule model(file("hooked.pt"));
  model.to(device());
  const at::Tensor rows = torch::tensor({{10.0, 10.0}, {30.0, 30.0}}, device());
  EXPECT_TENSORS(model.forward({rows}).toTensor(), torch::tensor({{0.0, 0.0}, {4.0, 4.0}}), {.absolute = 1e-4});
  refresh_batch_norm(model, std::vector<Batch>{{rows}, {rows + 20}},
                     [&](const Batch& batch) { return model.forward({batch[0]}).isTensor(); });
  EXPECT_TENSORS(model.named_buffers()["norm.running_mean"], torch::full({2}, 3.0), {.absolute = 1e-5});
}

TEST_P(Scripts, RefuseWhatCannotBeFollowed) {
  const at::Tensor rows = torch::ones({3, 3});
  ScriptModule traced(file("traced.pt"));
  EXPECT_TRUE(traced.forward({rows}).isTensor());
  traced.train();
  EXPECT_ERROR("Dropout was traced or frozen in eval mode", traced.forward({rows}));
  torch::jit::Module bare = torch::jit::load(file("scripted.pt"));
  ScriptModule wrapped(bare);
  EXPECT_ERROR("changes 'calls' of Scripted", wrapped.run("count", {}));
  EXPECT_EQ(bare.attr("calls").toInt(), 0);
  EXPECT_ERROR("changes 'seen' of Hooked", ScriptModule(file("hooked.pt")).run("note", {}));
  EXPECT_ERROR("opens an autocast of its own", ScriptModule(file("opens_autocast.pt")).forward({rows}));
  EXPECT_ERROR("is not a file that torch.jit.save() wrote", ScriptModule(file("types.safetensors")));

  SGD optimizer(wrapped.named_parameters());
  const auto train = [&](const std::function<c10::IValue()>& forward) {
    return Trainer(wrapped, optimizer, [&](const Batch& /*batch*/) { return forward().toTensor().sum(); })
        .train_batch({});
  };
  EXPECT_ERROR("Put it into an ampguard::ScriptModule", train([&] { return bare.forward({rows}); }));
  // A script that is not being trained, such as a teacher, may be called directly.
  torch::jit::Module teacher = torch::jit::load(file("traced.pt"));
  EXPECT_TRUE(train([&] { return teacher.forward({rows}), wrapped.forward({rows}); }).step->applied());
}

}  // namespace
}  // namespace ampguard::testing

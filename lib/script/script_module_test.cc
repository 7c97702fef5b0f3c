#include <torch/script.h>
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/expect.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/reference.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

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
  EXPECT_NEAR(*epochs[0].validation_loss, python["eval_loss"].get<double>(), 1e-5);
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
      if (resumes) trainer.load(scratch / "run");
      trainer.fit(batches(), {.max_steps = steps, .save_to = scratch / "run"});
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

TEST_P(Scripts, SayWhatCannotBeFollowed) {
  const at::Tensor rows = torch::ones({3, 3});
  Warnings warnings;
  ScriptModule(file("traced.pt")).forward({rows});
  ScriptModule counting(file("scripted.pt"));
  counting.forward({rows});
  counting.run("count", {});
  EXPECT_EQ(counting.run("count", {}).toInt(), 2);
  EXPECT_THAT(std::exchange(warnings.messages, {}),
              ElementsAre(HasSubstr("was traced"), HasSubstr("changes 'calls' of Scripted")));
  EXPECT_ERROR("opens an autocast of its own", ScriptModule(file("opens_autocast.pt")).forward({rows}));
  EXPECT_ERROR("is not a file that torch.jit.save() wrote", ScriptModule(file("types.safetensors")));

  torch::jit::Module bare = torch::jit::load(file("scripted.pt"));
  torch::nn::Module shell;
  SGD optimizer(Tensors{*bare.parameters().begin()});
  Trainer(shell, optimizer, [&](const Batch& batch) {
    return bare.forward({batch[0]}).toTensor().sum();
  }).train_batch({rows});
  EXPECT_THAT(std::exchange(warnings.messages, {}),
              ::testing::Contains(HasSubstr("Put it into an ampguard::ScriptModule")));
  ScriptModule wrapped(bare);
  Trainer(wrapped, optimizer, [&](const Batch& batch) {
    return wrapped.forward({batch[0]}).toTensor().sum();
  }).train_batch({rows});
  EXPECT_THAT(warnings.messages, ElementsAre());
}

}  // namespace
}  // namespace ampguard::testing

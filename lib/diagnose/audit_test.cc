#include "ampguard/diagnose/audit.h"

#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

auto has_checked(const std::string& part_of_name) {
  return Contains(Field(&CheckedOperator::operation, HasSubstr(part_of_name)));
}

auto left_out(const std::string& part_of_name, Unchecked reason) {
  return AllOf(Field(&UncheckedOperator::operation, HasSubstr(part_of_name)),
               Field(&UncheckedOperator::reason, reason));
}

class Auditing : public LibraryTest {
 protected:
  Audit audit_of(const std::function<at::Tensor(const at::Tensor&)>& loss_of_output, double scale = 1,
                 const AuditOptions& options = {}) {
    layer->to(device());
    const auto loss = [&](const Batch& batch) { return loss_of_output(layer(batch[0])); };
    return Diagnoser(*layer, loss, {.precision = at::kHalf, .scale = scale})
        .audit({torch::randn({16, 8}, device())}, options);
  }
  static at::Tensor squared(const at::Tensor& output) { return output.square().mean(); }

  nn::Linear layer{8, 4};
};
AMPGUARD_RUN_ON_EACH_BACKEND(Auditing);

TEST_P(Auditing, LeavesARunAsItWouldHaveBeen) {
  const auto weights_after = [&](bool is_audited) {
    torch::manual_seed(3);
    nn::Sequential model(nn::Linear(4, 8), nn::BatchNorm1d(8), nn::Dropout(0.5), nn::Linear(8, 1));
    model->to(device());
    const Batch batch = {torch::randn({6, 4}, device())};
    Adam optimizer(model->named_parameters());
    Trainer trainer(model, optimizer, [&](const Batch& rows) { return squared(model->forward(rows[0].mul_(1))); },
                    {.precision = at::kBFloat16, .accumulate = 2});
    for (int index = 0; index < 4; ++index) {
      trainer.train_batch(batch);
      if (!is_audited) continue;
      const Audit audit = trainer.diagnoser().audit(batch);
      EXPECT_TRUE(audit.passed()) << audit.text;
      EXPECT_THAT(audit.checked, has_checked("batch_norm_backward"));
      EXPECT_THAT(audit.unchecked,
                  ElementsAre(AllOf(left_out("", Unchecked::kRandom), Field(&UncheckedOperator::module, "2"))));
    }
    return state_of(*model);
  };
  EXPECT_TENSORS(weights_after(true), weights_after(false));
}

TEST_P(Auditing, ChecksBackwardAtAScaleThatFits) {
  // The gradient of each of the 64 outputs is 4, and that of a bias 64.
  const Audit audit = audit_of([](const at::Tensor& output) { return output.mul(0).add(output).sum() * 4; }, 0x1p20);
  EXPECT_TRUE(audit.passed() && audit.is_finite) << audit.text;
  EXPECT_EQ(audit.scale, 512);
  EXPECT_THAT(audit.unchecked, IsEmpty());
}

TEST_P(Auditing, ExcusesASumWhoseTermsCancel) {
  // The exact sum is 1, and 1e8 + 1 is 1e8 in fp32.
  const at::Tensor terms = torch::tensor({1e8F, 1.0F, -1e8F, 0.0F, 3e8F, -3e8F});
  ASSERT_NE(terms.sum().item<double>(), 1);
  const Audit audit = audit_of([&](const at::Tensor& output) { return squared(output) + terms.sum(); });
  EXPECT_TRUE(audit.passed()) << audit.text;
  EXPECT_THAT(audit.checked, has_checked("aten::sum"));
}

TEST_P(Auditing, ExcusesAttentionWhoseGradientsAreSubnormalInFp16) {
  nn::Module model;
  const auto leaf = [&](const char* name, int64_t length) {
    return model.register_parameter(name, torch::randn({1, 1, length, 64}, device()));
  };
  const Tensors leaves = {leaf("query", 64), leaf("key", 4096), leaf("value", 4096)};
  const auto loss = [&](const Batch& batch) {
    return (torch::scaled_dot_product_attention(leaves[0], leaves[1], leaves[2]) * batch[0]).sum();
  };
  const Audit audit = Diagnoser(model, loss, {.precision = at::kHalf}).audit({torch::randn({64, 64}, device()) * 1e-4});
  EXPECT_TRUE(audit.passed()) << audit.text;
}

TEST(AuditOfOwnOperators, ASensitiveRowExcusesNoOtherAndAnRmsNormKeepsItsEpsilon) {
  torch::manual_seed(0);
  torch::Library library(torch::Library::DEF, "audit_test", std::nullopt, __FILE__, __LINE__);
  const auto define = [&](const std::string& schema, auto kernel) {
    library.def(schema.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kernel));
  };
  define("softmax(Tensor values) -> Tensor", [](const at::Tensor& values) {
    at::Tensor result = values.softmax(-1);
    if (values.scalar_type() == at::kFloat) result[63] *= 1.1;
    return result;
  });
  define("rms_norm(Tensor values, float? eps) -> Tensor",
         [](const at::Tensor& values, std::optional<double> eps) { return at::rms_norm(values, {64}, {}, eps); });
  nn::Module model;
  const auto audit_of = [&](const char* name, const std::vector<c10::IValue>& arguments) {
    const auto loss = [&](const Batch& /*batch*/) {
      std::vector<c10::IValue> stack = arguments;
      c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
      return stack[0].toTensor().square().sum();
    };
    return Diagnoser(model, loss).audit({});
  };
  const at::Tensor scores = torch::randn({64, 64});
  scores[0] = -1e9;
  EXPECT_THAT(audit_of("audit_test::softmax", {scores}).wrong,
              ElementsAre(Field(&WrongOperator::operation, "audit_test::softmax")));
  const Audit norm = audit_of("audit_test::rms_norm", {torch::randn({4, 64}) * 1e-3, c10::IValue()});
  EXPECT_TRUE(norm.passed() && norm.unchecked.empty()) << norm.text;
}

TEST_P(Auditing, BlamesNoOperatorForANanThatItWasGiven) {
  const Audit audit = audit_of([](const at::Tensor& output) { return squared(output.log()); }, 1024);
  EXPECT_TRUE(audit.passed()) << audit.text;
  EXPECT_FALSE(audit.is_finite);
  EXPECT_THAT(audit.unchecked, Contains(left_out("aten::mean", Unchecked::kNotFinite)));
  EXPECT_THAT(audit.text, HasSubstr("The loss or a gradient is not finite"));
}

TEST_P(Auditing, NamesAnOperatorThatHasNoFp64) {
  torch::Library library(torch::Library::DEF, "audit_test", std::nullopt, __FILE__, __LINE__);
  library.def("narrow_only(Tensor values) -> Tensor");
  library.impl("narrow_only",
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, [](const at::Tensor& values) {
                 TORCH_CHECK(values.scalar_type() == at::kHalf, "it takes only fp16");
                 return values.clone();
               }));
  const Audit audit = audit_of([](const at::Tensor& output) {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("audit_test::narrow_only", "");
    return squared(output + op.typed<at::Tensor(const at::Tensor&)>().call(output.detach()));
  });
  EXPECT_THAT(audit.unchecked, ElementsAre(left_out("audit_test::narrow_only", Unchecked::kNoFp64)));
  EXPECT_THAT(audit.text, HasSubstr("were not checked: audit_test::narrow_only (it takes only fp16)."));
}

struct ByPointer : torch::autograd::Function<ByPointer> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& values) {
    at::Tensor copy = at::empty_like(values);
    std::memcpy(copy.data_ptr(), values.data_ptr(), values.nbytes());
    return copy;
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, const Tensors& gradients) {
    return {at::empty_like(gradients[0]).copy_(gradients[0])};
  }
};

TEST_P(Auditing, SaysThatAKernelOfTheProgramsOwnWasNotChecked) {
  const Audit audit = audit_of([](const at::Tensor& output) { return squared(ByPointer::apply(output.cpu())); });
  EXPECT_THAT(audit.unchecked, ElementsAre(AllOf(left_out("aten::empty_like", Unchecked::kOwnKernel),
                                                 Field(&UncheckedOperator::calls, 1))));
}

TEST_P(Auditing, TakesItsToleranceFromTheOptions) {
  EXPECT_TRUE(audit_of(squared).passed());
  const Audit strict = audit_of(squared, 1, {.tolerance = 0.01});
  EXPECT_THAT(strict.wrong,
              Contains(AllOf(Field(&WrongOperator::operation, "aten::addmm"),
                             Field(&WrongOperator::result, "result (fp16[16, 4])"),
                             Field(&WrongOperator::arguments, "self fp16[4], mat1 fp16[16, 8], mat2 fp16[8, 4]"))));
}

TEST_P(Auditing, RefusesBadInput) {
  EXPECT_ERROR("tolerance", audit_of(squared, 1, {.tolerance = 0}));
  EXPECT_ERROR("needs a batch that has a loss", audit_of([](const at::Tensor& /*output*/) { return at::Tensor(); }));
  EXPECT_ERROR("shape '[5]' is invalid", audit_of([](const at::Tensor& output) { return output.view({5}); }));
  EXPECT_TRUE(audit_of(squared).passed());
}

template <class Rnn>
void expect_a_sound_rnn(Rnn rnn, at::Device device, at::ScalarType precision, bool is_packed) {
  rnn->to(device);
  const auto loss = [&](const Batch& batch) {
    const auto packed = nn::utils::rnn::pack_padded_sequence(batch[0], torch::tensor({5, 3, 2}));
    const at::Tensor output =
        is_packed ? std::get<0>(rnn->forward_with_packed_input(packed)).data() : std::get<0>(rnn->forward(batch[0]));
    return output.square().sum();
  };
  const Audit audit = Diagnoser(*rnn, loss, {.precision = precision}).audit({torch::randn({5, 3, 4}, device)});
  EXPECT_TRUE(audit.passed()) << audit.text;
  EXPECT_THAT(audit.unchecked, IsEmpty()) << audit.text;
  if (device.is_cuda()) {
    EXPECT_THAT(audit.checked, has_checked("cudnn_rnn_backward"));
  }
}

TEST_P(Auditing, HasAFormulaForEachFusedRnn) {
  for (const at::ScalarType precision : {at::kFloat, at::kHalf}) {
    for (const bool is_packed : {false, true}) {
      const auto check = [&](auto rnn) { expect_a_sound_rnn(rnn, device(), precision, is_packed); };
      check(nn::LSTM(nn::LSTMOptions(4, 6).num_layers(2).bidirectional(true)));
      check(nn::LSTM(nn::LSTMOptions(4, 6).bias(false).batch_first(true)));
      check(nn::LSTM(nn::LSTMOptions(4, 6).proj_size(3)));
      check(nn::GRU(nn::GRUOptions(4, 6)));
      check(nn::RNN(nn::RNNOptions(4, 6).nonlinearity(torch::kReLU)));
    }
  }
}

// A GPU's attention kernels cannot run here. This kernel answers their calls from LibTorch's plain attention, so that
// the audit meets their real schemas. It multiplies the gradient of the keys by `factor_of_keys`.
double factor_of_keys = 1;

void stand_in_for_attention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::IValue> given = torch::jit::pop(*stack, op.schema().arguments().size());
  const auto argument = [&](const char* name) {
    const std::optional<int> index = op.schema().argumentIndexWithName(name);
    return index ? given[*index] : c10::IValue();
  };
  const c10::impl::ForceDispatchKeyGuard with_autograd(c10::default_included_set, c10::default_excluded_set);
  const at::AutoGradMode with_grad(true);
  Tensors leaves;
  for (const char* name : {"query", "key", "value", "attn_bias"}) {
    if (argument(name).isTensor() && argument(name).toTensor().defined())
      leaves.push_back(argument(name).toTensor().detach().to(at::kFloat).requires_grad_());
  }
  Tensors results = {std::get<0>(at::_scaled_dot_product_attention_math(
      leaves[0], leaves[1], leaves[2], leaves.size() > 3 ? std::optional(leaves[3]) : std::nullopt, /*dropout_p=*/0,
      argument("is_causal").toBool(), std::nullopt, argument("scale").toOptional<double>(), /*enable_gqa=*/true))};
  if (op.schema().name().ends_with("backward")) {
    results = torch::autograd::grad(results, leaves, {given[0].toTensor().to(at::kFloat)});
    results[1] = results[1] * factor_of_keys;
  }
  for (size_t index = 0; const c10::Argument& result : op.schema().returns()) {
    // Each kernel lays out its logsumexp in its own way, and the remaining results are integers.
    const at::Tensor other = index == 1 ? at::full({1}, NAN) : at::zeros({}, at::kLong);
    const at::Tensor value = index < results.size() ? results[index].detach().to(at::kBFloat16) : other;
    stack->push_back(result.type()->kind() == c10::TypeKind::TensorType ? c10::IValue(value) : c10::IValue(0));
    ++index;
  }
}

TEST(AuditOfAttention, HasAFormulaForEachKernelOfAGpu) {
  torch::manual_seed(0);
  nn::Module model;
  const at::Tensor query = model.register_parameter("query", torch::randn({2, 4, 5, 8}, at::kBFloat16));
  const at::Tensor key = model.register_parameter("key", torch::randn({2, 2, 7, 8}, at::kBFloat16));
  const at::Tensor value = model.register_parameter("value", torch::randn({2, 2, 7, 8}, at::kBFloat16));
  const at::Tensor bias = model.register_parameter("bias", torch::randn({2, 4, 5, 7}, at::kBFloat16));
  const std::map<std::string, std::function<at::Tensor()>> kernels = {
      {"flash", [&] { return std::get<0>(at::_scaled_dot_product_flash_attention(query, key, value, 0, true)); }},
      {"efficient",
       [&] { return std::get<0>(at::_scaled_dot_product_efficient_attention(query, key, value, bias, true)); }},
      {"cudnn", [&] {
         return std::get<0>(
             at::_scaled_dot_product_cudnn_attention(query, key, value, bias.detach(), true, 0, false, false, 0.2));
       }}};
  for (const auto& each : kernels) {
    const std::string name = "_scaled_dot_product_" + each.first + "_attention";
    torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
    for (const std::string& op : {name, name + "_backward"})
      library.impl(op.c_str(), torch::CppFunction::makeFromBoxedFunction<stand_in_for_attention>());
    const Diagnoser diagnoser(model, [&](const Batch& /*batch*/) { return each.second().to(at::kFloat).sin().sum(); });

    factor_of_keys = 1;
    const Audit sound = diagnoser.audit({});
    EXPECT_TRUE(sound.passed()) << sound.text;
    EXPECT_THAT(sound.unchecked, IsEmpty()) << sound.text;
    factor_of_keys = 0.75;
    EXPECT_THAT(diagnoser.audit({}).wrong,
                ElementsAre(AllOf(Field(&WrongOperator::operation, "aten::" + name + "_backward"),
                                  Field(&WrongOperator::error, ::testing::DoubleNear(0.25, 0.02)))));
    factor_of_keys = NAN;
    EXPECT_THAT(diagnoser.audit({}).text, HasSubstr("(bf16[2, 2, 7, 8]) has an inf or a NaN where fp64 has a number"));
  }
}

}  // namespace
}  // namespace ampguard::testing

// Puts one faulty kernel at a time into a small model. The audit has to name that operator and no other, with its
// module and direction, and has to pass the same model without the fault.
#include <ATen/core/dispatch/Dispatcher.h>
#include <gmock/gmock.h>
#include <torch/library.h>
#include <torch/torch.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "ampguard/amp/autocast.h"
#include "ampguard/amp/cast_weights.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/diagnose/diagnoser.h"
#include "ampguard/nn/data_parallel.h"
#include "ampguard/nn/recompute.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;
using at::Tensor;
using torch::jit::Stack;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A Call is one call of a sound kernel, whose results a fault then overwrites.
struct Call {
  Tensor in(size_t index) const { return before[index].toTensor(); }
  Tensor out(size_t index = 0) const { return results[index].toTensor(); }

  Stack before;  // These are copies of the arguments, from before the kernel has written to any.
  Stack arguments;
  Stack results;
};

enum class Road { kPlain, kRecomputed, kDataParallel };

struct Fault {
  std::string operation;  // The name has an overload if the operator has one.
  bool in_backward = false;
  std::string module = "block.layer";
  at::ScalarType type = at::kBFloat16;
  // With no `spoil`, the fault is LibTorch's own, and shows once Autocast's rules are switched off.
  std::function<void(const Call&)> spoil = nullptr;
};

struct Setting {
  std::vector<int64_t> input;
  int64_t tokens = 0;  // With a number of tokens, the input is their indices.
  int64_t output_width = input.back();
  // With narrow weights there is no autocast, so norms, sums and softmax run in the narrow type.
  bool narrow_weights = false;
  double loss_weight = 1;
  Road road = Road::kPlain;
};

Stack copies_in(const Stack& values, bool fp64) {
  Stack copies = values;
  for (c10::IValue& value : copies) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const Tensor tensor = value.toTensor();
    value = fp64 && tensor.is_floating_point() ? tensor.to(at::kDouble) : tensor.clone();
  }
  return copies;
}

// The result is the largest error in any tensor, as a share of the largest exact element of that tensor.
double largest_error(const Stack& actual, const Stack& exact) {
  double largest = 0;
  for (size_t index = 0; index < actual.size(); ++index) {
    if (!exact[index].isTensor() || !exact[index].toTensor().defined()) continue;
    const Tensor right = exact[index].toTensor().to(at::kDouble), given = actual[index].toTensor().to(at::kDouble);
    if (right.numel() == 0 || given.equal(right)) continue;
    const auto error = ((given - right).abs().max() / right.abs().max()).item<double>();
    largest = std::max(largest, std::isnan(error) ? kInfinity : error);
  }
  return largest;
}

struct Errors {
  double of_libtorch = 0;
  double with_fault = 0;
};

// This kernel wraps the one that was registered before it. With `errors`, it also measures each call against fp64.
struct FaultyKernel : c10::OperatorKernel {
  FaultyKernel(c10::SafeKernelFunction kernel, Fault planted, Errors* measured)
      : sound(std::move(kernel)), fault(std::move(planted)), errors(measured) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    Call call{.before = {}, .arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec(), .results = {}};
    const bool is_hit = call.arguments[0].toTensor().scalar_type() == fault.type;
    if (is_hit) call.before = copies_in(call.arguments, /*fp64=*/false);
    sound.callBoxed(op, keys, stack);
    if (!is_hit) return;
    call.results = torch::jit::last(*stack, op.schema().returns().size()).vec();
    // Autocast would widen the arithmetic of a fault.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    if (errors) {
      measure(op, keys, call);
    } else {
      fault.spoil(call);
    }
  }

  void measure(const c10::OperatorHandle& op, c10::DispatchKeySet keys, const Call& call) const {
    Stack arguments = copies_in(call.before, /*fp64=*/true);
    for (size_t index = 0; index < arguments.size(); ++index) {
      if (op.schema().arguments()[index].name() == "input_dtype") arguments[index] = at::kDouble;
    }
    Stack results = arguments;
    sound.callBoxed(op, keys, &results);
    const auto error = [&] {
      return std::max(largest_error(call.results, results), largest_error(call.arguments, arguments));
    };
    errors->of_libtorch = std::max(errors->of_libtorch, error());
    if (fault.spoil) fault.spoil(call);
    errors->with_fault = std::max(errors->with_fault, error());
  }

  c10::SafeKernelFunction sound;
  Fault fault;
  Errors* errors;
};

// The fault is there for as long as the result lives.
torch::Library plant(const Fault& fault, at::Device device, Errors* errors = nullptr) {
  const c10::DispatchKey key = device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  const c10::OperatorName name = torch::jit::parseName(fault.operation);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str());
  auto kernel = std::make_unique<FaultyKernel>(op.getComputedKernelForDispatchKey(key), fault, errors);
  const Warnings about_overriding_a_kernel;
  torch::Library library(torch::Library::IMPL, name.name.substr(0, name.name.find(':')), key, __FILE__, __LINE__);
  library.impl(fault.operation.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  return library;
}

// The operators fused::* stand for a team's own kernels, which compute in at least fp32 and round once.
Tensor widened(const Tensor& x) { return x.to(c10::promoteTypes(x.scalar_type(), at::kFloat)); }
Tensor inverse_rms(const Tensor& x) { return (x.square().mean(-1, true) + 1e-6).rsqrt(); }
Tensor rms_norm(const Tensor& x) { return (widened(x) * inverse_rms(widened(x))).type_as(x); }
Tensor rms_norm_backward(const Tensor& gradient, const Tensor& x) {
  const Tensor inverse = inverse_rms(widened(x)), y = widened(x) * inverse;
  return (inverse * (widened(gradient) - y * (widened(gradient) * y).mean(-1, true))).type_as(x);
}

TORCH_LIBRARY(fused, library) {
  library.def("rms_norm(Tensor x) -> Tensor");
  library.def("rms_norm_backward(Tensor gradient, Tensor x) -> Tensor");
  library.impl("rms_norm", c10::DispatchKey::CompositeExplicitAutograd, rms_norm);
  library.impl("rms_norm_backward", c10::DispatchKey::CompositeExplicitAutograd, rms_norm_backward);
}

Tensor call_operator(const char* name, Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return stack[0].toTensor();
}

struct FusedRmsNorm : torch::autograd::Function<FusedRmsNorm> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return call_operator("fused::rms_norm", {x});
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    return {call_operator("fused::rms_norm_backward", {gradients[0], context->get_saved_variables()[0]})};
  }
};

// A Formula is a layer without weights.
struct Formula : nn::Module {
  explicit Formula(std::function<Tensor(const Tensor&)> function) : body(std::move(function)) {}
  Tensor forward(const Tensor& x) { return body(x); }

  std::function<Tensor(const Tensor&)> body;
};

nn::AnyModule formula(std::function<Tensor(const Tensor&)> body) {
  return nn::AnyModule(std::make_shared<Formula>(std::move(body)));
}

nn::Linear projection(int64_t in, int64_t out) { return nn::Linear(nn::LinearOptions(in, out).bias(false)); }

struct Block : nn::Module {
  explicit Block(nn::AnyModule inner) : layer(std::move(inner)) { register_module("layer", layer.ptr()); }
  Tensor forward(const Tensor& x) { return layer.forward(x); }

  nn::AnyModule layer;
};

struct Net : nn::Module {
  Net(const nn::AnyModule& layer, const Setting& setting)
      : is_recomputed(setting.road == Road::kRecomputed),
        stem(register_module("stem", projection(setting.input.back(), setting.input.back()))),
        block(register_module("block", std::make_shared<Block>(layer))),
        head(register_module("head", projection(setting.output_width, 4))) {}

  Tensor forward(const Tensor& input) {
    const Tensor x = input.is_floating_point() ? stem(input) : input;
    if (!is_recomputed) return head(block->forward(x));
    return head(recompute(*block, [this](const Tensors& in) { return Tensors{block->forward(in[0])}; }, {x})[0]);
  }

  bool is_recomputed;
  nn::Linear stem;
  std::shared_ptr<Block> block;
  nn::Linear head;
};

std::string place(const std::string& operation, const std::string& module, bool in_backward) {
  return operation.substr(0, operation.find('.')) + " in '" + module + (in_backward ? "', backward" : "', forward");
}

class Faults : public LibraryTest {
 public:
  static constexpr std::array kBackends = {BackendName::kCpu, BackendName::kSimulated};

 protected:
  template <typename Layer>
  static void expect_it_named(const Layer& layer, const Setting& setting, const Fault& fault) {
    audit_with_and_without(nn::AnyModule(layer), setting, fault);
  }

 private:
  static void audit_with_and_without(const nn::AnyModule& layer, const Setting& setting, const Fault& fault) {
    Net net(layer, setting);
    net.to(device());
    const at::ScalarType narrow = fault.type == at::kFloat ? at::kBFloat16 : fault.type;
    if (setting.narrow_weights) cast_weights(net, narrow);
    const Batch batch = {setting.tokens > 0 ? torch::randint(setting.tokens, setting.input, at::kLong).to(device())
                                            : torch::randn(setting.input).to(device(), net.stem->weight.scalar_type())};
    std::optional<DataParallel> parallel;
    if (setting.road == Road::kDataParallel) {
      const auto replica = [&] {
        const auto copy = std::make_shared<Net>(layer.clone(), setting);
        return Replica{copy, [copy](const Tensors& in) { return Tensors{copy->forward(in[0])}; }};
      };
      parallel.emplace(net, replica, devices_in_turn(device(), 2));
    }
    bool has_rules = true;
    // Every row has the same target, so that gradients add up over rows as they do early in training.
    const LossFunction loss = [&](const Batch& in) {
      std::optional<c10::impl::ExcludeDispatchKeyGuard> no_rules;
      if (!has_rules) no_rules.emplace(internal::kSpareDispatchKey);
      const Tensor output = (parallel ? parallel->forward({in[0]})[0] : net.forward(in[0])).to(at::kFloat);
      return setting.loss_weight * at::mse_loss(output, at::full_like(output, 3));
    };
    const DiagnoserOptions options{.precision = setting.narrow_weights ? at::kFloat : narrow,
                                   .scale = narrow == at::kHalf ? 256.0 : 1.0};
    const Diagnoser diagnoser(net, loss, options);

    const Audit sound = diagnoser.audit(batch);
    EXPECT_TRUE(sound.passed()) << "Without the fault: " << sound.text;

    has_rules = fault.spoil != nullptr;
    expect_a_real_error(fault, [&] {
      const Tensor value = [&] {
        const Autocast autocast(device(), options.precision);
        return loss(batch).value().mean;
      }();
      (options.scale * value).backward();
    });

    const std::optional<torch::Library> planted = fault.spoil ? std::optional(plant(fault, device())) : std::nullopt;
    const Audit audit = diagnoser.audit(batch);
    std::set<std::string> named;
    for (const WrongOperator& wrong : audit.wrong) {
      named.insert(place(wrong.operation, wrong.module, wrong.in_backward));
      EXPECT_EQ(wrong.type, fault.type) << audit.text;
      EXPECT_GT(wrong.error, wrong.allowed) << audit.text;
      EXPECT_THAT(audit.text, ::testing::HasSubstr(wrong.operation));
    }
    EXPECT_THAT(named, ::testing::ElementsAre(place(fault.operation, fault.module, fault.in_backward))) << audit.text;
  }

  // This measure owes nothing to the audit. An epsilon is twice the most that one rounding loses.
  static void expect_a_real_error(const Fault& fault, const std::function<void()>& pass) {
    const double epsilon = fault.type == at::kBFloat16 ? 0x1p-7 : fault.type == at::kHalf ? 0x1p-10 : 0x1p-23;
    Errors errors;
    const torch::Library measuring = plant(fault, device(), &errors);
    pass();
    EXPECT_GT(errors.with_fault, 6 * epsilon);
    if (fault.spoil) {
      EXPECT_LT(errors.of_libtorch, errors.with_fault / 6);
    }
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Faults);

// These faults are in kernels that only the CPU runs.
class CpuFaults : public Faults {
 public:
  static constexpr std::array kBackends = {BackendName::kCpu};
};
AMPGUARD_RUN_ON_EACH_BACKEND(CpuFaults);

TEST_P(CpuFaults, LibTorchSumsAnEmbeddingsGradientInBf16) {
  expect_it_named(nn::Embedding(3, 16), {.input = {16, 256}, .tokens = 3, .output_width = 16, .narrow_weights = true},
                  {.operation = "aten::embedding_dense_backward", .in_backward = true});
}

// Each thread has a sum of its own, so the rows grow with the threads.
TEST_P(CpuFaults, LibTorchSumsALayerNormsGradientInBf16) {
  expect_it_named(nn::LayerNorm(nn::LayerNormOptions({16})),
                  {.input = {int64_t{1024} * at::get_num_threads(), 16}, .narrow_weights = true},
                  {.operation = "aten::native_layer_norm_backward", .in_backward = true});
}

TEST_P(CpuFaults, LibTorchSumsAPaddingsGradientInFp16) {
  expect_it_named(nn::ReplicationPad2d(nn::ReplicationPad2dOptions({0, 0, 0, 6000})),
                  {.input = {1, 1, 4, 8}, .narrow_weights = true},
                  {.operation = "aten::replication_pad2d_backward", .in_backward = true, .type = at::kHalf});
}

TEST_P(CpuFaults, LibTorchSumsAnAdaptivePoolsGradientInBf16) {
  expect_it_named(nn::AdaptiveMaxPool2d(nn::AdaptiveMaxPool2dOptions({2048, 4})),
                  {.input = {1, 2, 2, 4}, .narrow_weights = true},
                  {.operation = "aten::adaptive_max_pool2d_backward", .in_backward = true});
}

TEST_P(CpuFaults, LibTorchSumsOverlappingWindowsInBf16) {
  expect_it_named(formula([](const Tensor& x) { return x.unfold(0, 512, 1).mean(-1); }), {.input = {1024, 2}},
                  {.operation = "aten::unfold_backward", .in_backward = true});
}

TEST_P(CpuFaults, AttentionGivesNanForAMaskedBlockOfKeys) {
  const auto attend = [](const Tensor& x) {
    return at::scaled_dot_product_attention(x, x, x, at::arange(64).lt(48).expand({64, 64}));
  };
  const auto spoil = [](const Call& call) { call.out(1).slice(2, 48).fill_(std::nan("")); };
  expect_it_named(
      formula(attend), {.input = {2, 2, 64, 16}},
      {.operation = "aten::_scaled_dot_product_flash_attention_for_cpu_backward", .in_backward = true, .spoil = spoil});
}

TEST_P(CpuFaults, ACausalMaskLetsOneKeyTooManyThrough) {
  const auto spoil = [](const Call& call) {
    const Tensor scores = widened(call.in(0)).matmul(widened(call.in(1)).mT()) / 4;
    const Tensor hidden = at::ones({32, 32}, at::kBool).triu(2);
    call.out().copy_(scores.masked_fill(hidden, -kInfinity).softmax(-1).matmul(widened(call.in(2))));
  };
  expect_it_named(
      formula([](const Tensor& x) { return at::scaled_dot_product_attention(x, x, x, {}, 0, true); }),
      {.input = {2, 2, 32, 16}},
      {.operation = "aten::_scaled_dot_product_flash_attention_for_cpu", .type = at::kHalf, .spoil = spoil});
}

// The output is right, and the schema does not say that the operator writes to its statistics.
TEST_P(CpuFaults, BatchNormSwapsTheSharesOfItsRunningVariance) {
  const auto spoil = [](const Call& call) {
    call.arguments[4].toTensor().copy_(0.1 * call.in(4) + 0.9 * widened(call.in(0)).var(0));
  };
  expect_it_named(nn::BatchNorm1d(16), {.input = {64, 16}}, {.operation = "aten::native_batch_norm", .spoil = spoil});
}

TEST_P(Faults, ABiasGradientHasANarrowAccumulator) {
  const auto spoil = [](const Call& call) {
    call.out().zero_();
    for (const Tensor& row : call.in(0).unbind(0)) call.out().add_(row);
  };
  expect_it_named(nn::Linear(8, 8), {.input = {600, 8}},
                  {.operation = "aten::sum.dim_IntList", .in_backward = true, .spoil = spoil});
}

TEST_P(Faults, AScanHasANarrowAccumulator) {
  const auto spoil = [](const Call& call) {
    // The scan in backward has another sign, and is left sound.
    if (call.in(0).lt(0).any().item<bool>()) return;
    for (int64_t step = 1; step < call.out().size(0); ++step)
      call.out()[step].copy_(call.out()[step - 1] + call.in(0)[step]);
  };
  expect_it_named(formula([](const Tensor& x) { return x.sigmoid().cumsum(0) / 256; }),
                  {.input = {1000, 8}, .narrow_weights = true}, {.operation = "aten::cumsum", .spoil = spoil});
}

TEST_P(Faults, AVectorLoopDropsItsTail) {
  const auto spoil = [](const Call& call) { call.out().view(-1).slice(0, call.out().numel() / 16 * 16).zero_(); };
  expect_it_named(nn::GELU(), {.input = {333, 47}}, {.operation = "aten::gelu", .spoil = spoil});
}

TEST_P(Faults, OneTileOfAProductMissesItsLastTerms) {
  const auto spoil = [](const Call& call) {
    const Tensor rows = call.in(1).slice(0, 256, 272).slice(1, 48), columns = call.in(2).slice(1, 64, 80).slice(0, 48);
    call.out().slice(0, 256, 272).slice(1, 64, 80).sub_(rows.mm(columns));
  };
  expect_it_named(nn::Linear(64, 256), {.input = {512, 64}, .output_width = 256},
                  {.operation = "aten::addmm", .spoil = spoil});
}

TEST_P(Faults, OneRowOfALargeGradientRepeatsItsNeighbour) {
  const auto spoil = [](const Call& call) { call.out()[2048].copy_(call.out()[2047]); };
  expect_it_named(nn::SiLU(), {.input = {4096, 16}},
                  {.operation = "aten::silu_backward", .in_backward = true, .spoil = spoil});
}

TEST_P(Faults, SoftmaxIsWrongAbove1250Rows) {
  const auto spoil = [](const Call& call) { call.out().slice(0, 1250).copy_(call.out().slice(0, 0, 30)); };
  expect_it_named(nn::Softmax(1), {.input = {1280, 24}, .narrow_weights = true},
                  {.operation = "aten::_softmax", .type = at::kHalf, .spoil = spoil});
}

TEST_P(Faults, AFiltersGradientIsAQuarterOfItsSize) {
  const auto spoil = [](const Call& call) { call.out(1).div_(4); };
  // Autocast runs a convolution in fp32 where the processor has no narrow one, so this one has no such rule.
  struct Filter : nn::Module {
    Tensor forward(const Tensor& x) {
      const c10::impl::ExcludeDispatchKeyGuard no_rules(internal::kSpareDispatchKey);
      return conv(x);
    }
    nn::Conv2d conv = register_module("conv", nn::Conv2d(2, 2, 1));
  };
  expect_it_named(
      std::make_shared<Filter>(), {.input = {2, 2, 4, 8}},
      {.operation = "aten::convolution_backward", .in_backward = true, .module = "block.layer.conv", .spoil = spoil});
}

TEST_P(Faults, AFusedNormsSquaresOverflowFp16) {
  const auto spoil = [](const Call& call) { call.out().copy_(call.in(0) * inverse_rms(call.in(0))); };
  expect_it_named(formula([](const Tensor& x) { return FusedRmsNorm::apply(160 * x); }), {.input = {64, 32}},
                  {.operation = "fused::rms_norm", .type = at::kHalf, .spoil = spoil});
}

TEST_P(Faults, AFusedNormsGradientLacksATerm) {
  const auto spoil = [](const Call& call) { call.out().copy_(call.in(0) * inverse_rms(widened(call.in(1)))); };
  expect_it_named(formula([](const Tensor& x) { return FusedRmsNorm::apply(x); }), {.input = {64, 32}},
                  {.operation = "fused::rms_norm_backward", .in_backward = true, .spoil = spoil});
}

TEST_P(Faults, LogSoftmaxOverflowsWithoutItsMaximum) {
  const auto spoil = [](const Call& call) { call.out().copy_(call.in(0) - call.in(0).exp().sum(1, true).log()); };
  expect_it_named(formula([](const Tensor& x) { return (8 * x).log_softmax(1); }),
                  {.input = {64, 32}, .narrow_weights = true},
                  {.operation = "aten::_log_softmax", .type = at::kHalf, .spoil = spoil});
}

TEST_P(Faults, AVarianceIsADifferenceOfNarrowMeans) {
  const auto spoil = [](const Call& call) {
    const Tensor x = call.in(0), mean = x.mean(-1, true);
    call.out().copy_((x - mean) * ((x.square().mean(-1, true) - mean.square()).clamp_min(0) + 1e-5).rsqrt());
  };
  expect_it_named(formula([](const Tensor& x) { return at::group_norm(x + 8, 1); }),
                  {.input = {64, 32}, .narrow_weights = true},
                  {.operation = "aten::native_group_norm", .type = at::kHalf, .spoil = spoil});
}

TEST_P(Faults, AKernelIgnoresStrides) {
  const auto spoil = [](const Call& call) {
    const Tensor x = call.arguments[0].toTensor();
    call.out().copy_(widened(x.as_strided(x.sizes(), {x.size(1), 1})).tanh());
  };
  expect_it_named(formula([](const Tensor& x) { return x.slice(1, 0, 16).tanh(); }),
                  {.input = {32, 32}, .output_width = 16}, {.operation = "aten::tanh", .spoil = spoil});
}

TEST_P(Faults, AnInPlaceOperatorIgnoresItsSlope) {
  const auto spoil = [](const Call& call) { call.out().copy_(call.in(0).relu()); };
  expect_it_named(nn::LeakyReLU(nn::LeakyReLUOptions().negative_slope(0.2).inplace(true)), {.input = {32, 32}},
                  {.operation = "aten::leaky_relu_", .spoil = spoil});
}

TEST_P(Faults, AGradientIsFivePercentTooLargeInBf16) {
  expect_it_named(nn::Sigmoid(), {.input = {64, 32}},
                  {.operation = "aten::sigmoid_backward", .in_backward = true, .spoil = [](const Call& call) {
                     call.out().mul_(1.05);
                   }});
}

TEST_P(Faults, AProductIsFivePercentTooSmallInBf16) {
  expect_it_named(nn::Linear(256, 32), {.input = {32, 256}, .output_width = 32},
                  {.operation = "aten::addmm", .spoil = [](const Call& call) { call.out().mul_(0.95); }});
}

// Of the model's three layers, only the head has a result of this shape.
TEST_P(Faults, OneLayersWeightGradientIsOnePercentTooLargeInFp16) {
  const auto spoil = [](const Call& call) {
    if (call.out().numel() == int64_t{4} * 24) call.out().mul_(1.01);
  };
  expect_it_named(nn::Linear(32, 24), {.input = {128, 32}, .output_width = 24},
                  {.operation = "aten::mm", .in_backward = true, .module = "head", .type = at::kHalf, .spoil = spoil});
}

TEST_P(Faults, SubnormalGradientsAreFlushedToZero) {
  const auto spoil = [](const Call& call) { call.out().masked_fill_(call.out().abs() < 0x1p-14, 0); };
  expect_it_named(nn::GELU(), {.input = {64, 32}, .loss_weight = 0x1p-15},
                  {.operation = "aten::gelu_backward", .in_backward = true, .type = at::kHalf, .spoil = spoil});
}

// The values are right, so only the gradient suffers.
TEST_P(Faults, APoolReturnsTheFirstIndexOfEachWindow) {
  const auto spoil = [](const Call& call) {
    const Tensor corners = at::arange(64, call.out(1).options()).view({8, 8}).slice(0, 0, 8, 2).slice(1, 0, 8, 2);
    call.out(1).copy_(corners);
  };
  expect_it_named(nn::MaxPool2d(2), {.input = {4, 3, 8, 8}, .output_width = 4},
                  {.operation = "aten::max_pool2d_with_indices", .spoil = spoil});
}

TEST_P(Faults, AnFp32LossRoundsItsGradientToBf16) {
  const auto spoil = [](const Call& call) { call.out().copy_(call.out().to(at::kBFloat16)); };
  expect_it_named(
      nn::ReLU(), {.input = {64, 32}},
      {.operation = "aten::mse_loss_backward", .in_backward = true, .module = "", .type = at::kFloat, .spoil = spoil});
}

TEST_P(Faults, AGradientInsideRecomputeLacksASquare) {
  const auto spoil = [](const Call& call) { call.out().copy_(call.in(0) * (1 - call.in(1))); };
  expect_it_named(nn::Tanh(), {.input = {32, 32}, .road = Road::kRecomputed},
                  {.operation = "aten::tanh_backward", .in_backward = true, .spoil = spoil});
}

TEST_P(Faults, AReplicaAddsItsBiasTwice) {
  const auto spoil = [](const Call& call) { call.out().add_(call.in(0)); };
  expect_it_named(nn::Linear(16, 16), {.input = {32, 16}, .road = Road::kDataParallel},
                  {.operation = "aten::addmm", .type = at::kHalf, .spoil = spoil});
}

}  // namespace
}  // namespace ampguard::testing

#include "cases/audits/parts.h"

namespace ampguard::harness::audits {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// LibTorch has the operator, but no module.
struct RmsNorm : nn::Module {
  explicit RmsNorm(int64_t width) : weight(register_parameter("weight", torch::ones({width}))) {}

  at::Tensor forward(const at::Tensor& input) { return torch::rms_norm(input, weight.sizes(), weight, 1e-6); }

  at::Tensor weight;
};

// These are the operators that PyTorch's SyncBatchNorm calls, in a group of one process. Only CUDA has them.
struct SynchronizedNorm : torch::autograd::Function<SynchronizedNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias) {
    constexpr double kEpsilon = 1e-5;
    const auto [mean, inverse_deviation] = torch::batch_norm_stats(input, kEpsilon);
    context->save_for_backward({input, weight, mean, inverse_deviation});
    return torch::batch_norm_elemt(input, weight, bias, mean, inverse_deviation, kEpsilon);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto& [input, weight, mean, inverse_deviation] = std::tie(saved[0], saved[1], saved[2], saved[3]);
    const at::Tensor gradient = gradients[0].contiguous();
    const auto [sum, centred_sum, of_weight, of_bias] =
        torch::batch_norm_backward_reduce(gradient, input, mean, inverse_deviation, weight, true, true, true);
    const at::Tensor count = torch::full({1}, input.numel() / input.size(1), input.options().dtype(at::kInt));
    return {torch::batch_norm_backward_elemt(gradient, input, mean, inverse_deviation, weight, sum, centred_sum, count),
            of_weight, of_bias};
  }
};

struct SyncBatchNorm : nn::Module {
  explicit SyncBatchNorm(int64_t channels)
      : weight(register_parameter("weight", torch::ones({channels}))),
        bias(register_parameter("bias", torch::zeros({channels}))) {}

  at::Tensor forward(const at::Tensor& input) { return SynchronizedNorm::apply(input, weight, bias); }

  at::Tensor weight;
  at::Tensor bias;
};

// The mean is not 0, so that a careless variance loses digits.
at::Tensor activations(at::IntArrayRef shape, at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return (torch::randn(shape) * 2 + 3).contiguous(format);
}

// A weight of 1 and a bias of 0 would hide a kernel that ignores them.
nn::Sequential as_if_trained(const nn::Sequential& layers) {
  for (const at::Tensor& parameter : layers->parameters()) parameter.detach().add_(torch::randn_like(parameter), 0.2);
  return layers;
}

// BatchNorm's weights stay fp32 when a model is narrowed, and autocast has no rule for it, so one audit is enough.
void audit_batch_norm(Auditor& audit, const at::Tensor& input, const nn::Sequential& layers) {
  OnLearnedInput model(input, as_if_trained(layers));
  audit(model, model.squared_error(audit.precision()), {torch::randn_like(input)});
}

void audit_norm(Auditor& audit, const at::Tensor& input, const nn::Sequential& layers) {
  OnLearnedInput model(input, as_if_trained(layers));
  audit_both_ways(audit, model, model.squared_error(audit.precision()), {torch::randn_like(input)});
}

void add_images(Case& failure, const std::string& layout, at::MemoryFormat format) {
  // The activation hands the norm a gradient in the input's layout.
  add_audit(failure, "batch_norm_" + layout, [=](Auditor& audit) {
    const int64_t channels = audit.size(64, 4);
    audit_batch_norm(audit, activations({32, channels, audit.size(56, 28), audit.size(56, 28)}, format),
                     nn::Sequential({{"norm", nn::BatchNorm2d(channels)}, {"activation", nn::ReLU()}}));
  });

  add_audit(failure, "group_norm_" + layout, [=](Auditor& audit) {
    const int64_t channels = audit.size(320, 8);
    audit_norm(audit, activations({audit.size(8, 2), channels, 64, 64}, format),
               nn::Sequential({{"norm", nn::GroupNorm(audit.size(32, 2), channels)}}));
  });
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report.symptom = "This audit holds batch, group, layer and RMS norms over thousands of rows to fp64.";

  add_images(failure, "channels_first", at::MemoryFormat::Contiguous);
  add_images(failure, "channels_last", at::MemoryFormat::ChannelsLast);

  add_audit(failure, "batch_norm_of_rows", [](Auditor& audit) {
    const int64_t width = audit.size(1024, 8);
    audit_batch_norm(audit, activations({8192, width}), nn::Sequential({{"norm", nn::BatchNorm1d(width)}}));
  });

  add_audit(failure, "layer_norm", [](Auditor& audit) {
    const int64_t width = audit.size(1024, 16);
    audit_norm(audit, activations({16, 512, width}),
               nn::Sequential({{"norm", nn::LayerNorm(nn::LayerNormOptions({width}))}}));
  });

  add_audit(failure, "rms_norm", [](Auditor& audit) {
    const int64_t width = audit.size(4096, 16);
    audit_norm(audit, activations({8, 512, width}), nn::Sequential({{"norm", RmsNorm(width)}}));
  });

  // The report gives the operator and its types: narrow inputs and gradients, fp32 statistics, and a sum for each
  // channel that fp16 cannot hold. The shape is a guess, and the scale makes that sum about 400,000. Every back end but
  // `cuda` lacks the operator, and gives the same numbers to BatchNorm.
  add_audit(failure, "batch_norm_with_sums_beyond_fp16",
            {.shapes_of = {"https://github.com/pytorch/pytorch/issues/195701"}}, [](Auditor& audit) {
              const int64_t channels = audit.size(64, 2);
              const at::Tensor input = activations({32, channels, 56, 56});
              OnLearnedInput model(input, audit.is_on_a_gpu() ? nn::Sequential({{"norm", SyncBatchNorm(channels)}})
                                                              : nn::Sequential({{"norm", nn::BatchNorm2d(channels)}}));
              audit(model, model.squared_error(audit.precision()), {torch::randn_like(input) - 2},
                    {.scale = static_cast<double>(input.numel())});
            });
}

}  // namespace ampguard::harness::audits

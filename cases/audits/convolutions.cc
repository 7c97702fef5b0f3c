#include "cases/audits/parts.h"

namespace ampguard::harness::audits {
namespace {

// Autocast narrows a convolution's weights, so narrow weights would take the same kernels. The loss is a mean, and its
// scale grows with the result so that the gradient of a large result stays a normal fp16 number.
void audit_layers(Auditor& audit, const at::Tensor& input, const nn::Sequential& layers, at::IntArrayRef result) {
  OnLearnedInput model(input, layers);
  const at::Tensor target = torch::randn(result);
  audit(model, model.squared_error(audit.precision()), {target}, {.scale = static_cast<double>(target.numel()) / 1024});
}

void add_images(Case& failure, const std::string& layout, at::MemoryFormat format) {
  const auto images = [format](int64_t rows, int64_t channels, int64_t side) {
    return torch::randn({rows, channels, side, side}).contiguous(format);
  };

  add_audit(failure, "strided_2d_" + layout, [=](Auditor& audit) {
    const int64_t rows = audit.size(32, 4);
    const int64_t width = audit.size(64, 8);
    const int64_t side = audit.size(224, 64);
    audit_layers(audit, images(rows, 3, side),
                 nn::Sequential({{"stem", nn::Conv2d(nn::Conv2dOptions(3, width, 7).stride(2).padding(3))},
                                 {"plain", nn::Conv2d(nn::Conv2dOptions(width, width, 3).padding(1))},
                                 {"shortcut", nn::Conv2d(nn::Conv2dOptions(width, 2 * width, 1).stride(2))}}),
                 {rows, 2 * width, side / 4, side / 4});
  });

  add_audit(failure, "depthwise_and_grouped_2d_" + layout, [=](Auditor& audit) {
    const int64_t rows = audit.size(32, 8);
    const int64_t width = audit.size(96, 8);
    const int64_t side = audit.size(56, 28);
    audit_layers(
        audit, images(rows, width, side),
        nn::Sequential({{"depthwise", nn::Conv2d(nn::Conv2dOptions(width, width, 7).padding(3).groups(width))},
                        {"grouped", nn::Conv2d(nn::Conv2dOptions(width, width, 3).padding(2).dilation(2).groups(2))}}),
        {rows, width, side, side});
  });

  add_audit(failure, "transposed_2d_" + layout, [=](Auditor& audit) {
    const int64_t rows = audit.size(32, 16);
    const int64_t width = audit.size(128, 8);
    const int64_t side = audit.size(32, 16);
    audit_layers(
        audit, images(rows, width, side),
        nn::Sequential(
            {{"up", nn::ConvTranspose2d(nn::ConvTranspose2dOptions(width, width / 2, 4).stride(2).padding(1))}}),
        {rows, width / 2, 2 * side, 2 * side});
  });
}

constexpr int64_t kAuditedFrames = 4;

// The kernel is one frame deep, so each part of the result depends on that part of the video alone.
void hold_a_video_to_its_parts(const at::Tensor& weight, at::IntArrayRef shape) try {
  const at::Tensor video = torch::randn(shape, weight.options());
  const at::Tensor whole = torch::conv3d(video, weight);
  const double rounding = weight.scalar_type() == at::kHalf ? 0x1p-10 : 0x1p-7;
  for (int64_t frame = 0; frame < video.size(2); frame += kAuditedFrames) {
    const at::Tensor part = torch::conv3d(video.narrow(2, frame, kAuditedFrames).contiguous(), weight);
    const auto error = (whole.narrow(2, frame, kAuditedFrames) - part).abs().max().item<double>();
    TORCH_CHECK(error <= AuditOptions().tolerance * rounding * part.abs().max().item<double>(),
                "aten::convolution is wrong for a long video\nFrom frame ", frame, " on, it is off by ", error);
  }
} catch (const c10::OutOfMemoryError&) {
  TORCH_WARN("this GPU has no room for the whole video, so only its first frames were checked");
}

void add_reports(Case& failure) {
  // The report gives all of this. Its result is right with 1,250 rows.
  add_audit(
      failure, "1251_rows_1d", {.shapes_of = {"https://github.com/pytorch/pytorch/issues/59515"}}, [](Auditor& audit) {
        audit_layers(audit, torch::rand({1251, 8, 8}), nn::Sequential({{"conv", nn::Conv1d(8, 8, 3)}}), {1251, 8, 6});
      });

  // The short script in the report's thread gives all of this.
  add_audit(failure, "three_layers_on_one_image", {.shapes_of = {"https://github.com/pytorch/pytorch/issues/58123"}},
            [](Auditor& audit) {
              const int64_t width = audit.size(32, 2);
              audit_layers(audit, torch::rand({1, width, 64, 64}),
                           nn::Sequential({{"first", nn::Conv2d(width, 2 * width, 3)},
                                           {"second", nn::Conv2d(2 * width, 4 * width, 3)},
                                           {"third", nn::Conv2d(4 * width, 8 * width, 3)}}),
                           {1, 8 * width, 58, 58});
            });

  // The report gives all of this. Its 124 frames would take 15 GB in fp64, so the audit has 4, and the whole video is
  // then held to its own parts of that length.
  add_audit(failure, "large_frames_3d", {.shapes_of = {"https://github.com/pytorch/pytorch/issues/163539"}},
            [](Auditor& audit) {
              const int64_t height = audit.size(1280, 32);
              const int64_t width = audit.size(720, 18);
              const nn::Conv3d conv(nn::Conv3dOptions(16, 16, {1, 3, 3}));
              audit_layers(audit, torch::randn({1, 16, kAuditedFrames, height + 2, width + 2}),
                           nn::Sequential({{"conv", conv}}), {1, 16, kAuditedFrames, height, width});
              hold_a_video_to_its_parts(conv->weight.detach().to(audit.precision()),
                                        {1, 16, audit.size(124, 8), height + 2, width + 2});
            });
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report.symptom =
      "This audit holds convolutions of one to three dimensions to fp64, also with the shapes of bugs reported on "
      "GPUs.";

  add_audit(failure, "sound_1d", [](Auditor& audit) {
    const int64_t rows = audit.size(16, 2);
    const int64_t width = audit.size(256, 8);
    audit_layers(
        audit, torch::randn({rows, 1, 16000}),
        nn::Sequential({{"down", nn::Conv1d(nn::Conv1dOptions(1, width, 16).stride(8).padding(4))},
                        {"depthwise", nn::Conv1d(nn::Conv1dOptions(width, width, 31).padding(15).groups(width))},
                        {"up", nn::ConvTranspose1d(nn::ConvTranspose1dOptions(width, 1, 16).stride(8).padding(4))}}),
        {rows, 1, 16000});
  });

  add_images(failure, "channels_first", at::MemoryFormat::Contiguous);
  add_images(failure, "channels_last", at::MemoryFormat::ChannelsLast);

  add_audit(failure, "volumes_3d", [](Auditor& audit) {
    const int64_t width = audit.size(32, 4);
    const int64_t side = audit.size(48, 16);
    audit_layers(
        audit, torch::randn({2, width, side, side, side}),
        nn::Sequential({{"down", nn::Conv3d(nn::Conv3dOptions(width, 2 * width, 3).stride(2).padding(1))},
                        {"up", nn::ConvTranspose3d(nn::ConvTranspose3dOptions(2 * width, width, 2).stride(2))}}),
        {2, width, side, side, side});
  });

  add_reports(failure);
}

}  // namespace ampguard::harness::audits

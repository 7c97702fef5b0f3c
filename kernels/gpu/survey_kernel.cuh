// The kernel behind Backend::survey().
#pragma once

#include <cstdint>

#include "kernels/chunk_work.h"
#include "kernels/gpu/device.h"
#include "kernels/survey.h"

namespace ampguard::kernels::gpu::AMPGUARD_DEVICE_NAMESPACE {

inline constexpr int kSurveyThreads = 128;

AMPGUARD_KERNEL(kSurveyThreads) survey_kernel(const Survey survey) {
  const int thread = device::thread_index();
  const Chunk chunk = survey.chunks[device::block_index()];
  const Question question = survey.questions[chunk.tensor];
  const Span span = span_of(chunk, question.size);
  // A whole warp leaves, or none of it.
  if (span.begin + (thread - (thread % kWarpSize)) >= span.end) return;
  uint64_t sum = answer_over(question, span.begin + thread, span.end, kSurveyThreads);
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) sum += device::shuffle_down(sum, distance);
  if (thread % kWarpSize == 0 && sum != 0) device::atomic_add(&survey.answers[chunk.tensor], sum);
}

}  // namespace ampguard::kernels::gpu::AMPGUARD_DEVICE_NAMESPACE

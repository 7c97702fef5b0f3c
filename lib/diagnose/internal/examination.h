// Runs a recorded window again, batch after batch, and says whether and where it fails.
#pragma once

#include "ampguard/diagnose/internal/replay_pass.h"
#include "ampguard/diagnose/recording.h"

namespace ampguard::internal {

// Each level does the work of those before it, and more.
enum class Scrutiny : uint8_t {
  kRoutine,  // The passes are as in training.
  kReplay,
  kBlame,  // The diagnosis names the operator and its module, but has neither its whole text nor its last cause.
  kExplain,
};

struct Examination {
  ReplayResult result = {};
  bool has_overflowed = false;  // A gradient has overflowed at the window's scale, and not at scale 1.
  bool is_out_of_memory = false;
  Diagnosis diagnosis = {};
  // Each batch has the buffers that it began with and the draws that it got, and so can run without the others.
  std::vector<RecordedBatch> played = {};
  double total_weight = 0;
  double mean_loss = 0;
};

// The model has to have the window's weights.
Examination examine(const ReplaySubject& subject, const RecordedWindow& window, Scrutiny scrutiny);

// Tells whether a batch's loss, which was not finite, has used the loss scale and is finite at scale 1.
bool is_spoiled_by_the_scale(const ReplaySubject& subject, const RecordedWindow& window, size_t batch);

// This is what a rank finds of a window that has overflowed at a scale above 1. All ranks' findings go to is_routine().
struct OverflowFinding {
  bool fails_at_scale_1 = false;
  bool overflows_again = false;
  bool is_exact = false;
};
OverflowFinding look_into_overflow(const ReplaySubject& subject, RecordedWindow window);
bool is_routine(const std::vector<OverflowFinding>& findings);

}  // namespace ampguard::internal

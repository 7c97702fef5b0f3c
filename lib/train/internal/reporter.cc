#include "ampguard/train/internal/reporter.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "ampguard/distributed/ranks.h"
#include "kernels/ieee.h"

namespace ampguard::internal {
namespace {

using LogLine = nlohmann::ordered_json;

// JSON has no infinity or NaN, so those are strings.
LogLine number(std::optional<double> value) {
  if (!value) return nullptr;
  return is_finite(*value) ? LogLine(*value) : LogLine(is_nan(*value) ? "nan" : c10::str(*value));
}

std::optional<double> validation_loss_of(const EpochResult& epoch) {
  if (!epoch.validation || !epoch.validation->metrics.contains("loss")) return std::nullopt;
  return epoch.validation->metrics.at("loss");
}

std::string line_of(const LogLine& fields) { return fields.dump(-1, ' ', false, LogLine::error_handler_t::replace); }

}  // namespace

Reporter::Reporter(const TrainerOptions& options) {
  if (options.ranks && options.ranks->rank() > 0) return;
  on_terminal_ = options.progress_bar && isatty(STDERR_FILENO) != 0;
  if (options.log.empty()) return;
  log_.open(options.log, std::ios::app);
  TORCH_CHECK_VALUE(log_, "ampguard: log must be a file that can be written, but is ", options.log);
}

void Reporter::log(const std::string& line) {
  if (log_ << line << '\n' << std::flush) return;
  // A log that cannot be written does not stop training, which matters more.
  log_.close();
  TORCH_WARN("ampguard: the log cannot be written, and ends here");
}

void Reporter::draw(const EpochResult& so_far, bool ends_epoch) {
  constexpr int64_t kWidth = 16;
  std::ostringstream line;
  line << "\repoch " << so_far.epoch + 1;
  if (epochs_) line << '/' << *epochs_;
  if (max_steps_) line << " step " << steps_ << '/' << *max_steps_;
  if (batches_.value_or(0) > 0) {
    const int64_t filled = std::min(kWidth, kWidth * so_far.batches / *batches_);
    line << " [" << std::string(filled, '#') << std::string(kWidth - filled, '.') << ']';
  }
  line << ' ' << so_far.batches << std::setprecision(4);
  if (loss_) line << " loss " << *loss_;
  if (const auto loss = validation_loss_of(so_far); loss && ends_epoch) line << " validation " << *loss;
  if (scale_ != 1) line << " scale " << std::setprecision(6) << scale_;
  if (so_far.steps_skipped > 0) line << " skipped " << so_far.steps_skipped;
  std::cerr << line.str() << "\033[K" << (ends_epoch ? "\n" : "") << std::flush;
  last_drawn_ = std::chrono::steady_clock::now();
}

void Reporter::begin_epoch(std::optional<int64_t> epochs, std::optional<int64_t> max_steps,
                           std::optional<int64_t> batches) {
  in_epoch_ = true;
  max_steps_ = max_steps;
  epochs_ = epochs;
  if (batches) batches_ = batches;
}

void Reporter::batch(const BatchResult& result, const EpochResult& so_far) {
  if (result.loss) loss_ = result.loss;
  if (on_terminal_ && in_epoch_ && std::chrono::steady_clock::now() - last_drawn_ > std::chrono::milliseconds(100))
    draw(so_far, /*ends_epoch=*/false);
  if (!log_.is_open()) return;
  constexpr std::array kStatusNames = {"used",      "no_loss", "non_finite_loss",      "vetoed",
                                       "anomalous", "no_data", "non_finite_statistics"};
  log(line_of({{"event", "batch"},
               {"index", result.index},
               {"status", kStatusNames.at(static_cast<size_t>(result.status))},
               {"loss", number(result.loss)},
               {"count", result.count}}));
}

void Reporter::step(const StepResult& step, int64_t epoch, std::optional<FailureKind> failure) {
  const StepProgress& progress = step.progress();
  steps_ = progress.number;
  scale_ = step.scale();
  if (!log_.is_open()) return;
  const bool is_applied = step.non_finite_elements() == 0 && step.applied();
  const char* unfailed = step.non_finite_elements() > 0 ? "overflow" : (is_applied ? "applied" : "no_gradient");
  const std::string outcome = failure ? to_string(*failure) : unfailed;
  log(line_of({{"event", "step"},
               {"epoch", epoch},
               {"applied_steps", progress.number},
               {"outcome", outcome},
               {"scale", number(step.scale())},
               {"grad_norm", number(step.grad_norm())},
               {"first_non_finite", step.first_non_finite_parameter()},
               {"loss", number(progress.loss)},
               {"rate", number(progress.rate)},
               {"seconds", progress.seconds},
               {"elapsed_seconds", progress.elapsed_seconds}}));
}

void Reporter::failure(const RecordedFailure& failure) {
  if (!log_.is_open()) return;
  const bool has_file = !failure.file.empty();
  log(line_of({{"event", "failure"},
               {"kind", to_string(failure.kind)},
               {"step", failure.step},
               {"message", failure.message},
               {"recording", has_file ? LogLine(failure.file.string()) : LogLine()},
               {"not_recorded", has_file ? LogLine() : LogLine(failure.why_no_file)}}));
}

void Reporter::validation(const ValidationResult& result) {
  if (!log_.is_open()) return;
  LogLine metrics = LogLine::object();
  for (const auto& [name, value] : result.metrics) metrics[name] = number(value);
  log(line_of({{"event", "validation"},
               {"applied_steps", result.applied_steps},
               {"metrics", metrics},
               {"batches", result.batches},
               {"batches_left_out", result.batches_left_out},
               {"is_best", result.is_best}}));
}

void Reporter::end_epoch(const EpochResult& result) {
  // The last epoch's length is the best guess for a source that does not know its own.
  if (result.complete) batches_ = result.batches;
  loss_ = result.loss;
  if (on_terminal_) draw(result, /*ends_epoch=*/true);
  in_epoch_ = false;
  if (!log_.is_open() || !result.complete) return;
  log(line_of({{"event", "epoch"},
               {"epoch", result.epoch},
               {"loss", number(result.loss)},
               {"validation_loss", number(validation_loss_of(result))},
               {"batches_left_out", result.batches_left_out},
               {"steps_skipped", result.steps_skipped}}));
}

}  // namespace ampguard::internal

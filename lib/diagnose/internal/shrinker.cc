#include "ampguard/diagnose/internal/shrinker.h"

#include <numeric>

#include "ampguard/core/internal/modules.h"
#include "ampguard/diagnose/internal/batch_axes.h"
#include "ampguard/distributed/internal/control_plane.h"

namespace ampguard::internal {
namespace {

using Indices = std::vector<int64_t>;

// A trial on the wrong axis makes LibTorch warn of things that the user has not done.
struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
  c10::WarningUtils::WarningHandlerGuard guard{this};
};

// The sizes and values in a message change with the batch.
std::string without_numbers(std::string text) {
  std::erase_if(text, [](char each) { return std::string_view("0123456789.-+e").find(each) != std::string::npos; });
  return text;
}

auto signature_of(const Examination& found) {
  const Diagnosis& diagnosis = found.diagnosis;
  // Only a full explanation tells these two causes apart.
  const Cause cause = diagnosis.cause == Cause::kForwardOverflow ? Cause::kModelFault : diagnosis.cause;
  return std::tuple(found.result.failure, cause, diagnosis.operation, diagnosis.module,
                    without_numbers(found.result.error));
}

// A spike that was cut down until it is just above its limit would pass with any other rounding.
double with_a_margin(double limit, double value) {
  return value > limit ? std::min(std::midpoint(limit, value), limit + std::abs(limit)) : limit;
}

class Shrinker {
 public:
  Shrinker(const ReplaySubject& subject, const RecordedWindow& window, const Examination& failed)
      : subject_(subject), window_(window), smallest_(window), signature_(signature_of(failed)) {
    smallest_.batches = failed.played;
    smallest_.weight_before_shrinking = failed.total_weight;
    // A stall is shrunk to whatever fails in its window.
    if (smallest_.failure != FailureKind::kStall) smallest_.failure = failed.result.failure;
    smallest_.loss_limit = with_a_margin(window.loss_limit, failed.mean_loss);
    smallest_.norm_limit = with_a_margin(window.norm_limit, failed.result.grad_norm);
    if (smallest_.batches.size() > 1) accept({smallest_.batches.at(failed.diagnosis.batch)});
  }

  RecordedWindow run() {
    take_out_runs(std::ssize(smallest_.batches), [&](const Indices& kept, const Indices& /*gone*/) {
      std::vector<RecordedBatch> some;
      for (const int64_t index : kept) some.push_back(smallest_.batches[index]);
      return accept(some);
    });
    for (size_t batch = 0; batch < smallest_.batches.size(); ++batch) {
      // A cut changes which sizes are equal, and may make an entry needless that was needed before.
      const auto cuts = [&](const Axis& axis) { return shrink_along(batch, axis); };
      while (std::ranges::any_of(possible_axes(smallest_.batches[batch].tensors), cuts)) {
      }
    }
    smallest_.loss_limit = window_.loss_limit;
    smallest_.norm_limit = window_.norm_limit;
    return smallest_;
  }

 private:
  bool is_late() const { return std::chrono::steady_clock::now() >= subject_.deadline; }

  // Takes out ever smaller runs of the `size` entries, for as long as `accepts` the ones that are left and that are
  // gone.
  void take_out_runs(int64_t size, const std::function<bool(const Indices& kept, const Indices& gone)>& accepts) const {
    for (int64_t run = size; run > 1 && size > 1;) {
      run = (std::min(run, size) + 1) / 2;
      // The end goes first, because a later step depends on the earlier ones.
      for (int64_t end = size; end > 0 && size > 1 && !is_late();) {
        const int64_t start = std::max<int64_t>(end - run, 0);
        Indices kept;
        Indices gone;
        for (int64_t index = 0; index < size; ++index) (index >= start && index < end ? gone : kept).push_back(index);
        if (!kept.empty() && accepts(kept, gone)) size = std::ssize(kept);
        end = start;
      }
    }
  }

  // There is no result after the deadline, or if the batch cannot be cut, as a sparse one may not.
  std::optional<Examination> trial(const std::function<std::vector<RecordedBatch>()>& batches) const {
    std::optional<Examination> found;
    error_of([&] {
      RecordedWindow window = smallest_;
      window.batches = batches();
      found = examine(subject_, window, Scrutiny::kBlame);
    });
    return found;
  }

  bool fails_alike(const std::optional<Examination>& found) const {
    return found && signature_of(*found) == signature_;
  }
  static bool runs_through(const std::optional<Examination>& found) {
    return found && found->result.failure != FailureKind::kException;
  }

  bool accept(const std::vector<RecordedBatch>& batches) {
    const std::optional<Examination> found = trial([&] { return batches; });
    if (!found || !fails_alike(found)) return false;
    smallest_.batches = found->played;
    return true;
  }

  std::optional<Examination> trial_along(size_t batch, const Axis& axis, const Indices& kept) const {
    return trial([&] {
      std::vector<RecordedBatch> batches = smallest_.batches;
      batches[batch] = cut_along(batches[batch], axis, kept);
      return batches;
    });
  }

  // What follows an exception has not run, and might refuse the smaller batch once the model is mended. So a batch that
  // is no larger has to have run through, such as one made of the entries that are gone. If those throw too, only rows
  // may go.
  bool suits_the_rest_of_the_pass(size_t batch, const Axis& axis, size_t size, const Indices& gone) const {
    Indices others;
    while (others.size() < size) others.push_back(gone[others.size() % gone.size()]);
    const std::optional<Examination> found = trial_along(batch, axis, others);
    const size_t fewest_rows = running_variances(subject_.model).empty() ? 1 : 2;
    return runs_through(found) || (fails_alike(found) && axis.is_the_rows() && size >= fewest_rows);
  }

  // A size of 1 broadcasts against any other, so it is another size that shows whether an axis is real.
  bool is_real(size_t batch, const Axis& axis, int64_t size) {
    const auto known = std::ranges::find(probed_, std::tuple(batch, axis, size), &Probe::first);
    if (known != probed_.end()) return known->second;
    Indices probe(size - 1);
    std::iota(probe.begin(), probe.end(), 0);
    const std::optional<Examination> found = trial_along(batch, axis, size == 2 ? Indices{0, 1, 1} : probe);
    return probed_.emplace_back(std::tuple(batch, axis, size), runs_through(found) || fails_alike(found)).second;
  }

  bool shrink_along(size_t batch, const Axis& axis) {
    const int64_t size = axis.size_in(smallest_.batches[batch].tensors);
    if (is_late() || !is_real(batch, axis, size)) return false;
    size_t fewest_that_ran = SIZE_MAX;
    take_out_runs(size, [&](const Indices& kept, const Indices& gone) {
      const std::optional<Examination> found = trial_along(batch, axis, kept);
      if (runs_through(found)) fewest_that_ran = std::min(fewest_that_ran, kept.size());
      if (!found || !fails_alike(found)) return false;
      if (kept.size() < fewest_that_ran && !suits_the_rest_of_the_pass(batch, axis, kept.size(), gone)) return false;
      if (kept.size() == 1 && smallest_.spare.empty()) smallest_.spare = smallest_.batches;
      smallest_.batches = found->played;
      return true;
    });
    return axis.size_in(smallest_.batches[batch].tensors) < size;
  }

  NoWarnings no_warnings_;
  const ReplaySubject& subject_;
  const RecordedWindow& window_;
  RecordedWindow smallest_;
  decltype(signature_of(Examination())) signature_;
  using Probe = std::pair<std::tuple<size_t, Axis, int64_t>, bool>;
  std::vector<Probe> probed_;
};

}  // namespace

RecordedWindow shrink_window(const ReplaySubject& subject, const RecordedWindow& window, const Examination& failed) {
  return Shrinker(subject, window, failed).run();
}

}  // namespace ampguard::internal

#include "ampguard/state/internal/file.h"

#include "ampguard/base/internal/on_exit.h"
#include "ampguard/checkpoint/checkpoint.h"
#include "ampguard/checkpoint/internal/open_checkpoint.h"
#include "ampguard/checkpoint/internal/safetensors_file.h"
#include "ampguard/checkpoint/internal/sparse.h"

namespace ampguard::internal {
namespace {

// Collective. Rank 0 fetches each deferred tensor as it writes it, and the others help in the same order. If it cannot
// write, it still fetches the rest, or they would wait for it.
void write_on_first_rank(const std::filesystem::path& path, NamedTensors file, int rank) {
  Tensors to_fetch;
  size_t next = 0;
  for (auto& item : file) {
    if (!is_deferred(*item)) continue;
    to_fetch.push_back(*item);
    *item = deferred(item->sizes(), item->scalar_type(), {[&] { return fetched(to_fetch[next++]); }});
  }
  const std::exception_ptr error = rank == 0 ? error_of([&] { write_checkpoint(path, file); }) : nullptr;
  while (next < to_fetch.size()) fetched(to_fetch[next++]);
  if (error) std::rethrow_exception(error);
}

}  // namespace

void save_file(const std::filesystem::path& path, Meetings& meetings, Part& whole) {
  NamedTensors state;
  whole.save(StateWriter(state));
  naming_the_file("write", path, [&] {
    meetings.together(Call::kSave, [&] { state = widest_first(with_sparse_packed(state)); });
    meetings.together(Call::kSave, [&] { write_on_first_rank(path, state, meetings.rank()); });
  });
}

LoadReport load_file(const std::filesystem::path& path, Meetings& meetings, Part& whole, const LoadOptions& options) {
  meetings.meet(Call::kLoad);
  NamedTensors state;
  const StateReader reader(state, "it");
  Loading& loading = reader.loading();
  loading.allowed = options;
  naming_the_file("load", path, [&] {
    OnExit undo([&] {
      for (; !loading.undo.empty(); loading.undo.pop_back()) or_warn(loading.undo.back());
    });
    uint64_t mine = 0;
    Part::Restore restore;
    meetings.together(Call::kLoad, [&] {
      const OpenCheckpoint file = open_checkpoint(path);
      mine = file.checksum;
      state = with_sparse_unpacked(file.tensors);
      restore = whole.check(reader);
      reader.check_all_used();
    });
    // They may have, where each machine has a disk of its own.
    for (const uint64_t theirs : meetings.meet(Call::kLoad, mine)) {
      TORCH_CHECK_VALUE(theirs == mine, "the ranks have read different files");
    }
    meetings.together(Call::kLoad, [&] {
      for (const Loading::Attempt& attempt : loading.attempts) {
        loading.undo.push_back(attempt.prepare_undo());
        attempt.run();
      }
    });
    undo.release();
    for (bool* torn : loading.torn) *torn = true;
    meetings.together(Call::kLoad, [&] {
      restore();
      for (const Loading::Action& action : loading.last) action();
    });
    for (bool* torn : loading.torn) *torn = false;
  });
  return loading.report;
}

}  // namespace ampguard::internal

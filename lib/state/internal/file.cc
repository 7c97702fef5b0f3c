#include "ampguard/state/internal/file.h"

#include <c10/util/hash.h>

#include "ampguard/base/internal/on_exit.h"
#include "ampguard/checkpoint/checkpoint.h"
#include "ampguard/checkpoint/internal/safetensors_file.h"
#include "ampguard/checkpoint/internal/sparse.h"

namespace ampguard::internal {
namespace {

// Enough to notice that ranks have read different files, as they may where each machine has a disk of its own.
struct Fingerprint {
  size_t hash = 0;

  void add(const at::Tensor& tensor) {
    hash = c10::hash_combine(
        hash, std::hash<std::string_view>()({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()}));
  }
};

}  // namespace

void save_file(const std::filesystem::path& path, Meetings& meetings, Part& whole) {
  NamedTensors state;
  whole.save(StateWriter(state));
  naming_the_file("write", path, [&] {
    meetings.together(Call::kSave, [&] {
      if (meetings.rank() == 0) write_checkpoint(path, with_sparse_packed(state));
    });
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
    Fingerprint mine;
    Part::Restore restore;
    meetings.together(Call::kLoad, [&] {
      const NamedTensors file = read_checkpoint(path);
      for (const auto& item : file) mine.add(*item);
      state = with_sparse_unpacked(file);
      restore = whole.check(reader);
      reader.check_all_used();
    });
    for (const Fingerprint& theirs : meetings.meet(Call::kLoad, mine)) {
      TORCH_CHECK_VALUE(theirs.hash == mine.hash, "the ranks have read different files");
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

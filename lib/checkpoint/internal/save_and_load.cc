// Writes a Checkpoint to its file and reads it back, on all ranks together.
#include <nlohmann/json.hpp>

#include "ampguard/checkpoint/internal/entries.h"
#include "ampguard/checkpoint/internal/generators.h"
#include "ampguard/checkpoint/internal/version_1.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/io/checkpoint_file.h"
#include "ampguard/io/internal/safetensors_file.h"
#include "ampguard/io/internal/sparse.h"

namespace ampguard {
namespace internal {

NamedTensors with_other_ranks(const NamedTensors& state, ControlPlane& control_plane) {
  using Json = nlohmann::json;
  const std::string own = prefix_of_rank(control_plane.rank());
  NamedTensors all;
  Json listed = Json::array();
  for (const auto& item : state) {
    if (control_plane.rank() > 0 && (item.key().starts_with(own) || item.key().starts_with("sparse/" + own))) {
      listed.push_back(Json::array({item.key(), item->sizes().vec(), item->scalar_type()}));
    } else {
      all.insert(item.key(), *item);
    }
  }
  std::string mine;
  Json::to_cbor(listed, mine);
  for (int rank = 0; const std::string& theirs : control_plane.all_gather_text(mine)) {
    for (const Json& entry : Json::from_cbor(theirs)) {
      const auto [key, sizes, type] = entry.get<std::tuple<std::string, std::vector<int64_t>, at::ScalarType>>();
      const at::Tensor held = rank == control_plane.rank() ? state[key] : at::Tensor();
      const auto fetch = [&control_plane, rank, held, sizes = sizes, type = type] {
        const at::Tensor values = at::empty(sizes, type);
        if (held.defined()) values.copy_(fetched(held).detach());
        control_plane.host().broadcast(values, rank).wait();
        return values;
      };
      all.insert(key, c10::multiply_integers(sizes) > 0 ? deferred(sizes, type, {fetch}) : at::empty(sizes, type));
    }
    ++rank;
  }
  return all;
}

namespace {

// All ranks call this. Rank 0 fetches each deferred tensor as it writes it, and the others take part in the same order.
// If rank 0 cannot write, it still fetches the rest, or the others would wait for it forever.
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

OpenCheckpoint open_state(const std::filesystem::path& path) {
  OpenCheckpoint file = open_checkpoint(path);
  file.tensors = with_sparse_unpacked(file.tensors);
  // The keys show the version. The metadata does not, because write_checkpoint() may have copied an old file.
  if (!file.tensors.contains(".ranks")) file.tensors = from_version_1(file.tensors);
  return file;
}

}  // namespace internal

void Checkpoint::save(const std::filesystem::path& path) const {
  using namespace internal;
  Entries entries(*this);
  ControlPlane& control_plane = entries.control_plane();
  NamedTensors state;
  const StateWriter out(state, control_plane.rank());
  int64_t ranks = control_plane.size();
  out.add(Counts{{".ranks", &ranks}});
  entries.save(out);
  generators_->save(out.in(".random"), entries.device());
  naming_the_file("write", path, [&] {
    control_plane.run_on_all(SyncPoint::kSave, [&] { state = with_sparse_packed(state); });
    control_plane.run_on_all(SyncPoint::kSave, [&] { state = widest_first(with_other_ranks(state, control_plane)); });
    control_plane.run_on_all(SyncPoint::kSave, [&] { write_on_first_rank(path, state, control_plane.rank()); });
  });
}

// A load first checks the whole file, then runs the restores that may still refuse, and only then all the others.
LoadReport Checkpoint::load(const std::filesystem::path& path, const LoadOptions& options) const {
  using namespace internal;
  Entries entries(*this);
  ControlPlane& control_plane = entries.control_plane();
  control_plane.exchange(SyncPoint::kLoad);
  NamedTensors state;
  const StateReader reader(state, "it");
  LoadContext& loading = reader.context();
  // A queued action may hold a reader, which holds the context and every tensor that was read, so none may stay queued.
  const ScopeGuard drop_actions([&] { loading = {}; });
  loading.allowed = options;
  loading.rank = control_plane.rank();
  loading.ranks = control_plane.size();
  naming_the_file("load", path, [&] {
    ScopeGuard undo([&] {
      for (; !loading.undo.empty(); loading.undo.pop_back()) or_warn(loading.undo.back());
    });
    uint64_t mine = 0;
    Part::Restore restore_entries;
    Part::Restore restore_generators;
    control_plane.run_on_all(SyncPoint::kLoad, [&] {
      const OpenCheckpoint file = open_state(path);
      mine = file.checksum;
      state = file.tensors;
      int64_t ranks = 0;
      reader.read({{".ranks", &ranks}});
      TORCH_CHECK_VALUE(ranks > 0 && ranks <= std::ssize(state.items()), "it was saved by ", ranks,
                        " ranks, which it has no state for");
      loading.ranks_that_saved = static_cast<int>(ranks);
      restore_entries = entries.check(reader);
      restore_generators = generators_->check(reader.in(".random"));
      reader.check_all_used();
    });
    // The ranks may have read different files, if each machine has a disk of its own.
    for (const uint64_t theirs : control_plane.exchange(SyncPoint::kLoad, mine)) {
      TORCH_CHECK_VALUE(theirs == mine, "the ranks have read different files");
    }
    control_plane.run_on_all(SyncPoint::kLoad, [&] {
      for (const LoadContext::Attempt& attempt : loading.attempts) {
        loading.undo.push_back(attempt.prepare_undo());
        attempt.run();
      }
    });
    undo.release();
    for (bool* flag : loading.incomplete_flags) *flag = true;
    control_plane.run_on_all(SyncPoint::kLoad, [&] {
      restore_entries();
      restore_generators();
      for (const LoadContext::Action& action : loading.last) action();
    });
    for (bool* flag : loading.incomplete_flags) *flag = false;
  });
  return loading.report;
}

}  // namespace ampguard

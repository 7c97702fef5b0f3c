#include "ampguard/train/internal/run.h"

#include <c10/util/hash.h>

#include "ampguard/checkpoint/checkpoint.h"
#include "ampguard/ranks/internal/rank_state.h"

namespace ampguard::internal {
namespace {

std::vector<std::string> buffer_keys(const torch::nn::Module& model) {
  std::vector<std::string> keys = model.named_buffers().keys();
  for (std::string& key : keys) key.insert(0, "model/");
  return keys;
}

// Enough to notice that ranks have read different files, as they may where each machine has a disk of its own.
struct Fingerprint {
  size_t hash = 0;

  void add(const at::Tensor& tensor) {
    hash = c10::hash_combine(
        hash, std::hash<std::string_view>()({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()}));
  }
};

// So that a file which one rank cannot use gives the same kind of error on all.
void as_checkpoint_errors(const std::function<void()>& work) try { work(); } catch (const RankError& error) {
  throw CheckpointError(error.what());
}

}  // namespace

void Run::save(const std::filesystem::path& path) {
  meetings.meet(Call::kSave);
  NamedTensors state;
  for (const auto& [name, part] : parts()) part->save(StateWriter(state).in(name));
  add_other_ranks(state, buffer_keys(model), meetings);
  as_checkpoint_errors([&] {
    meetings.together(Call::kSave, [&] {
      if (meetings.rank() == 0) write_checkpoint(path, state);
    });
  });
}

void Run::load(const std::filesystem::path& path) {
  meetings.meet(Call::kLoad);
  as_checkpoint_errors([&] {
    NamedTensors state;
    Fingerprint mine;
    std::vector<Part::Restore> restores;
    meetings.together(Call::kLoad, [&] {
      const NamedTensors file = read_checkpoint(path);
      for (const auto& item : file) mine.add(*item);
      state = state_for_rank(file, buffer_keys(model), meetings.rank(), meetings.size());
      const StateReader reader(state, "it");
      for (const auto& [name, part] : parts()) restores.push_back(part->check(reader.in(name)));
      reader.check_all_used();
    });
    for (const Fingerprint& theirs : meetings.meet(Call::kLoad, mine)) {
      TORCH_CHECK_VALUE(theirs.hash == mine.hash, "the ranks have read different files");
    }
    // What one rank's optimizer refuses in the same file, they all do.
    meetings.together(Call::kLoad, [&] {
      for (const Part::Restore& restore : restores) restore();
    });
  });
}

}  // namespace ampguard::internal

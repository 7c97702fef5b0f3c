#include "ampguard/train/internal/run.h"

#include <c10/util/hash.h>

#include "ampguard/checkpoint/checkpoint.h"
#include "ampguard/checkpoint/internal/sparse.h"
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

void Run::check_ready_for(const char* call) const {
  TORCH_CHECK(running == nullptr, "ampguard: ", call, "() from ", running, "; call it from on_batch instead");
  TORCH_CHECK(!ScalerAccess::supplies(scaler).step_was_torn && !load_was_torn, "ampguard: ", call, "() after ",
              load_was_torn ? "load()" : "the optimizer's step()",
              " failed halfway, so that some weights may have changed and others not. "
              "The Trainer goes no further until it has loaded a checkpoint.");
}

void Run::save(const std::filesystem::path& path) {
  check_ready_for("save");
  meetings.meet(Call::kSave);
  schedule.settle();
  peers->compare_weights();
  NamedTensors state;
  for (const auto& [name, part] : parts()) part->save(StateWriter(state).in(name));
  add_other_ranks(state, buffer_keys(model), meetings);
  as_checkpoint_errors([&] {
    meetings.together(Call::kSave, [&] {
      if (meetings.rank() == 0) write_checkpoint(path, with_sparse_packed(state));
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
      state = state_for_rank(with_sparse_unpacked(file), buffer_keys(model), meetings.rank(), meetings.size());
      const StateReader reader(state, "it");
      for (const auto& [name, part] : parts()) restores.push_back(part->check(reader.in(name)));
      reader.check_all_used();
    });
    for (const Fingerprint& theirs : meetings.meet(Call::kLoad, mine)) {
      TORCH_CHECK_VALUE(theirs.hash == mine.hash, "the ranks have read different files");
    }
    bool has_begun = false;
    const std::exception_ptr error = error_of([&] {
      meetings.together(Call::kLoad, [&] {
        for (const Part::Restore& restore : restores) {
          restore();
          has_begun = true;
        }
      });
    });
    // Past the optimizer, only a lack of memory or a failed device can stop it.
    if (error) {
      load_was_torn = meetings.on_any_rank(Call::kLoad, has_begun) || load_was_torn;
      std::rethrow_exception(error);
    }
    load_was_torn = ScalerAccess::supplies(scaler).step_was_torn = false;
  });
}

}  // namespace ampguard::internal

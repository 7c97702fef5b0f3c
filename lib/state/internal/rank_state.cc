#include "ampguard/state/internal/rank_state.h"

#include <ATen/ops/scalar_tensor.h>
#include <torch/serialize.h>

#include <cstdlib>

#include "ampguard/checkpoint/internal/sparse.h"
#include "ampguard/checkpoint/internal/state.h"

namespace ampguard::internal {
namespace {

constexpr const char* kWindowCount = "window/count";
constexpr const char* kKept = "window/kept/";
constexpr const char* kBuffersAtStart = "window/buffer/";

// What a rank that is new copies from an earlier one.
bool is_copied(const std::string& key) {
  return key.starts_with("random/") || key.starts_with("epoch/random/") || key.starts_with("local/") ||
         key.starts_with("swa/live_buffer/");
}

bool is_own(const std::string& key) {
  return is_copied(key) || key == kWindowCount || key.starts_with(kKept) || key.starts_with(kBuffersAtStart);
}

// Only a micro-batch that was used leaves a rank with buffers of its own.
bool has_own_buffers(const NamedTensors& part) { return part.contains(std::string(kBuffersAtStart) + "0"); }

NamedTensors own_part(const NamedTensors& state, const std::vector<std::string>& buffers) {
  NamedTensors part;
  for (const auto& item : state) {
    if (is_own(item.key())) part.insert(item.key(), item.value());
  }
  for (const std::string& key : buffers) {
    if (has_own_buffers(part)) part.insert(key, StateReader(state, "it").any(key));
  }
  return part;
}

void put(NamedTensors& state, const std::string& key, const at::Tensor& value) {
  if (state.contains(key)) {
    state[key] = value;
  } else {
    state.insert(key, value);
  }
}

void inherit_window(NamedTensors& state, const NamedTensors& part, int64_t& kept) {
  const StateReader reader(part, "a rank's part of it");
  state[kWindowCount] = state[kWindowCount].add(reader.weight(kWindowCount));
  for (int index = 0; reader.has(c10::str(kKept, index, "/devices")); ++index, ++kept) {
    for (const auto& item : reader.in(c10::str(kKept, index)).all()) {
      state.insert(c10::str(kKept, kept, "/", item.key()), item.value());
    }
  }
  if (has_own_buffers(state)) return;
  for (const auto& item : part) {
    if (item.key().starts_with(kBuffersAtStart) || item.key().starts_with("model/")) put(state, item.key(), *item);
  }
}

}  // namespace

void add_other_ranks(NamedTensors& state, const std::vector<std::string>& buffers, Meetings& meetings) {
  if (meetings.size() == 1) return;
  c10::Dict<std::string, at::Tensor> mine;
  for (const auto& item : with_sparse_packed(own_part(state, buffers)))
    mine.insert(item.key(), item->detach().cpu().clone());
  const std::vector<char> bytes = torch::pickle_save(mine);
  const std::vector<std::string> parts = meetings.share({bytes.begin(), bytes.end()});
  for (size_t rank = 1; rank < parts.size() && meetings.rank() == 0; ++rank) {
    NamedTensors theirs;
    for (const auto& item : torch::pickle_load({parts[rank].begin(), parts[rank].end()}).toGenericDict()) {
      theirs.insert(item.key().toStringRef(), item.value().toTensor());
    }
    StateWriter(state).in(c10::str("rank/", rank)).add(with_sparse_unpacked(theirs));
  }
}

int ranks_that_saved(const NamedTensors& file) {
  int count = 1;
  while (file.contains(c10::str("rank/", count, "/", kWindowCount))) ++count;
  return count;
}

NamedTensors state_for_rank(const NamedTensors& file, const std::vector<std::string>& buffers, int rank, int size) {
  std::vector<NamedTensors> parts = {own_part(file, buffers)};
  parts.resize(ranks_that_saved(file));
  NamedTensors state;
  for (const auto& item : file) {
    const std::string& key = item.key();
    if (!key.starts_with("rank/")) {
      if (!is_own(key)) state.insert(key, item.value());
      continue;
    }
    const size_t number = std::strtoul(key.c_str() + 5, nullptr, 10);
    const std::string prefix = c10::str("rank/", number, "/");
    TORCH_CHECK_VALUE(number > 0 && number < parts.size() && key.starts_with(prefix), "it has '", key,
                      "', which there is no place for here");
    parts[number].insert(key.substr(prefix.size()), item.value());
  }

  for (const auto& item : parts[rank % parts.size()]) {
    if (is_copied(item.key())) state.insert(item.key(), item.value());
  }
  state.insert(kWindowCount, at::scalar_tensor(0, at::kDouble));
  int64_t kept = 0;
  for (size_t saved = rank; saved < parts.size(); saved += size) inherit_window(state, parts[saved], kept);
  // A rank that inherits no micro-batch has the buffers with which the window began.
  for (size_t index = 0; index < buffers.size() && !has_own_buffers(state) && has_own_buffers(parts[0]); ++index) {
    put(state, buffers[index], StateReader(parts[0], "it").any(c10::str(kBuffersAtStart, index)));
  }
  return state;
}

}  // namespace ampguard::internal

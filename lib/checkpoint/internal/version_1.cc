#include "ampguard/checkpoint/internal/version_1.h"

#include <ATen/ops/zeros.h>

#include <cstring>
#include <regex>

#include "ampguard/core/internal/state.h"

namespace ampguard::internal {
namespace {

// The first pattern that fits the start of a key is replaced. An empty replacement drops the key.
using Renames = std::vector<std::pair<const char*, const char*>>;

// These keys of a Trainer belong to one rank in version 2. What begins with ".random/" moves to the top of the file.
const Renames& own_keys() {
  static const Renames renames = {{"random/returned_", "draws/returned_"}, {"random/", ".random/"},
                                  {"epoch/random/source/", "data/draws/"}, {"epoch/random/", "data/start/"},
                                  {"window/count", "window/count"},        {"window/kept/", "window/kept/"},
                                  {"window/buffer/", "buffers/at_start/"}, {"local/", "buffers/own/"},
                                  {"swa/live_buffer/", "swa/live_buffer/"}};
  return renames;
}

std::optional<std::string> renamed(const std::string& key, const Renames& renames) {
  for (const auto& [from, to] : renames) {
    if (key.starts_with(from)) return *to == 0 ? "" : to + key.substr(std::strlen(from));
  }
  return std::nullopt;
}

class Migration {
 public:
  explicit Migration(const NamedTensors& file) : old_(file, "it") {}

  NamedTensors run() {
    if (old_.has(".random/0")) {
      move_checkpoint("");
    } else {
      TORCH_CHECK_VALUE(old_.has("position/batches_seen"),
                        "it holds tensors, but no run. read_checkpoint() reads those");
      move_trainer("");
    }
    put_count(".ranks", ranks_);
    // A Trainer that had no ranks may have been saved beside one that had.
    for (int rank = 1; rank < ranks_; ++rank) {
      for (const std::string& key : new_.keys()) {
        const std::string theirs = prefix_of_rank(rank) + key.substr(std::min(key.size(), prefix_of_rank(0).size()));
        const bool is_lacking = key.starts_with(prefix_of_rank(0) + ".random/") && !new_.contains(theirs);
        if (is_lacking) put(theirs, new_[key]);
      }
    }
    return new_;
  }

 private:
  StateReader old_in(const std::string& prefix) const {
    return prefix.empty() ? old_ : old_.in(prefix.substr(0, prefix.size() - 1));
  }
  void put(const std::string& key, at::Tensor value) {
    if (!new_.contains(key)) new_.insert(key, value);
    new_[key] = std::move(value);
  }
  void put_count(const std::string& key, int64_t count) { put(key, at::scalar_tensor(count, at::kLong)); }
  void put_text(const std::string& key, const std::string& text) {
    put(key, at::tensor(std::vector<uint8_t>(text.begin(), text.end()), at::kByte));
  }

  void move_checkpoint(const std::string& prefix) {
    const StateReader in = old_in(prefix);
    std::vector<std::string> trainers;
    for (const std::string& name : in.in(".kind").tensors().keys()) {
      if (in.in(".kind").text(name) == "a Trainer") trainers.push_back(name + "/");
    }
    const std::regex scalers_master(R"(\.masters/[^/]+/([^/]+)/(\d+))");
    for (const auto& item : in.deferred_tensors()) {
      const std::string& key = item.key();
      std::smatch parts;
      if (key.starts_with(".random/")) {
        put(prefix_of_rank(0) + key, *item);
      } else if (key.starts_with(".masters/") && std::regex_match(key, parts, scalers_master)) {
        put(prefix + parts.str(1) + "/stock/master/" + parts.str(2), *item);
      } else if (std::ranges::none_of(trainers, [&](const std::string& trainer) { return key.starts_with(trainer); })) {
        if (!new_.contains(prefix + key)) put(prefix + key, *item);
      }
    }
    for (const std::string& trainer : trainers) move_trainer(prefix + trainer);
  }

  void move_trainer(const std::string& prefix) {
    const StateReader in = old_in(prefix);
    const Renames shared = {{"user/", ""},
                            {"groups/", ".groups/optimizer/"},
                            {"switches/", ".switches/model/"},
                            {"untold/", "pending/step/"},
                            {"epoch/batch_rows", ""},
                            {"epoch/order", "data/order"},
                            {"epoch/scheduled", ""},
                            {"epoch/averaged", ""},
                            {"epoch/validated", ""},
                            {"epoch/untold_validation", ""}};
    const std::regex of_a_rank(R"(rank/(\d{1,9})/)");
    for (const auto& item : in.deferred_tensors()) {
      std::string key = item.key();
      int rank = 0;
      if (std::smatch parts; std::regex_search(key, parts, of_a_rank, std::regex_constants::match_continuous)) {
        rank = std::stoi(parts.str(1));
        key = parts.suffix().str();
        if (key.starts_with("model/")) key = "local/" + key.substr(std::strlen("model/"));
      }
      ranks_ = std::max(ranks_, rank + 1);
      if (const auto own = renamed(key, own_keys())) {
        put(prefix_of_rank(rank) + (own->starts_with(".random/") ? "" : prefix) + *own, *item);
      } else if (const std::string name = renamed(key, shared).value_or(key); !name.empty()) {
        put(prefix + name, *item);
      }
      if (key == "window/count") put(prefix_of_rank(rank) + prefix + "buffers/weight", *item);
      if (key.starts_with("window/buffer/") && rank == 0)
        put(prefix + "buffers/merged/" + key.substr(std::strlen("window/buffer/")), *item);
      if (key.starts_with("best/")) put(prefix + "patience/" + key.substr(std::strlen("best/")), *item);
      if (key.starts_with("epoch/validation/") && count(in, "epoch/untold_validation") != 0)
        put(prefix + "pending/" + key.substr(std::strlen("epoch/")), *item);
    }
    move_checkpoint(prefix + "user/");
    name_the_parts(prefix);
    fill_in_counts(prefix);
    list_pending_actions(prefix);
  }

  static int64_t count(const StateReader& in, const char* key) {
    int64_t found = 0;
    in.read_if_there({{key, &found}});
    return found;
  }

  void name_the_parts(const std::string& prefix) {
    for (const char* name :
         {"options", "extra", "plateau", "swa", "position", "epoch", "data", "window", "buffers", "draws", "pending"})
      put_text(prefix + ".kind/" + name, "a part of a Trainer");
    const Renames kinds = {{"model", "a model"},         {"optimizer", "an optimizer"}, {"scaler", "a scaler"},
                           {"scheduler", "a scheduler"}, {"best", "a Stateful"},        {"patience", "a Stateful"},
                           {"user", "a Checkpoint"}};
    for (const auto& [name, kind] : kinds) put_text(prefix + ".kind/" + name, kind);
    // Version 2 names a group's parameters after the model that has them.
    const StateReader groups = old_in(prefix).in("groups");
    for (size_t group = 1; groups.has(std::to_string(group) + "/parameters"); ++group) {
      std::string text;
      for (const std::string& name : groups.names(std::to_string(group) + "/parameters"))
        text.append(name.empty() ? "" : "model/" + name).push_back('\0');
      put_text(key_of(prefix + ".groups/optimizer/", group) + "/parameters", text);
    }
  }

  void fill_in_counts(const std::string& prefix) {
    const StateReader in = old_in(prefix);
    for (const char* key : {"position/idle_windows", "position/validated_at", "position/validated_average",
                            "position/run", "window/spoiled_by_scale", "data/order"}) {
      if (!new_.contains(prefix + key)) put_count(prefix + key, 0);
    }
    if (!in.has("window/loss")) put(prefix + "window/loss", at::zeros({2}, at::kDouble));
    if (!in.has("options/give_back_random_numbers"))
      put(prefix + "options/give_back_random_numbers", at::scalar_tensor(1, at::kDouble));
    put(prefix + "window/scale", in.tensor("scaler/scale"));
    const int64_t steps = count(in, "position/applied_steps");
    put_count(prefix + "position/is_scored", steps > 0 && count(in, "position/validated_at") == steps ? 1 : 0);
    const int64_t turns = in.has("epoch/random/0") ? count(in, "epoch/batches") : 0;
    put_count(prefix + "data/turns", turns);
    if (turns == 0 || count(in, "epoch/batch_rows") > 0)
      put_count(prefix + "data/rows", turns * count(in, "epoch/batch_rows"));
    if (turns == 0) put_count(prefix + "data/digest", 0);
    // A bare loss counts as 1 in version 1, and the sums that are under way have to be finished in that unit.
    put_count(prefix + "window/bare_counts_once", count(in, "window/batches") > 0 ? 1 : 0);
    put_count(prefix + "epoch/bare_counts_once", count(in, "epoch/batches") > 0 ? 1 : 0);
  }

  void list_pending_actions(const std::string& prefix) {
    const StateReader in = old_in(prefix);
    const auto is_set = [&](const char* key) { return count(in, key) != 0; };
    const bool epoch_is_ending = is_set("epoch/scheduled") || is_set("epoch/averaged") || is_set("epoch/validated");
    const std::vector<std::pair<const char*, bool>> actions = {
        {"tell_of_step", in.has("untold/outcome")},
        {"tell_of_validation", is_set("epoch/untold_validation") && in.has("epoch/validation/batches")},
        {"schedule_epoch", epoch_is_ending && !is_set("epoch/scheduled")},
        {"average", epoch_is_ending && !is_set("epoch/averaged")},
        {"validate_epoch", epoch_is_ending && !is_set("epoch/validated")},
        {"end_epoch", epoch_is_ending}};
    std::string text;
    for (const auto& [action, is_pending] : actions) {
      if (is_pending) text.append(action).push_back('\0');
    }
    put_text(prefix + "pending/actions", text);
  }

  StateReader old_;
  NamedTensors new_;
  int ranks_ = 1;
};

}  // namespace

NamedTensors from_version_1(const NamedTensors& file) { return Migration(file).run(); }

}  // namespace ampguard::internal

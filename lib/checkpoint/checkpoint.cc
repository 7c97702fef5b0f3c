#include "ampguard/checkpoint/checkpoint.h"

#include "ampguard/checkpoint/internal/entries.h"
#include "ampguard/checkpoint/internal/generators.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/distributed/internal/buffer_rule_table.h"

namespace ampguard {
namespace internal {
namespace {

uint64_t checksum_of(const NamedTensors& state) {
  uint64_t sum = 0;
  for (const auto& item : state) {
    const at::Tensor values = item->detach().to_dense().cpu().contiguous();
    sum = crc64(crc64(sum, item.key().data(), item.key().size()), values.const_data_ptr(), values.nbytes());
  }
  return sum;
}

// The program's own state may differ from rank to rank, as a place in its data does. A rank saves a copy of its own
// only if that differs from rank 0's.
SharedEntry per_rank_entry(const char* kind, const SaveFunction& save, const CheckFunction& check) {
  const auto part_for_ranks = [=](ControlPlane& control_plane) {
    const auto save_mine = [=, &control_plane](const StateWriter& out) {
      NamedTensors mine;
      save(StateWriter(mine));
      out.add(mine);
      if (control_plane.size() == 1) return;
      const std::vector<uint64_t> each = control_plane.exchange(SyncPoint::kSave, checksum_of(mine));
      if (each[control_plane.rank()] != each[0]) out.own().add(mine);
    };
    const auto check_mine = [=](const StateReader& in) {
      in.skip_all();
      const bool differs = std::ranges::any_of(in.ranks(), [](const StateReader& rank) { return !rank.is_empty(); });
      if (differs && !in.has_same_ranks())
        in.accept_difference(
            &LoadOptions::other_parts,
            "its '" + in.name() + "' differed between the ranks, and now there is another number of them",
            "all get rank 0's");
      return check(in.has_same_ranks() && !in.own().is_empty() ? in.own() : in);
    };
    return make_part(save_mine, check_mine);
  };
  return std::make_shared<Entry>(Entry{.kind = kind, .part_for_ranks = part_for_ranks});
}

}  // namespace

SharedEntry entry_for(torch::nn::Module& model) {
  return std::make_shared<Entry>(
      Entry{.kind = "a model", .model = &model, .flags = std::make_shared<ModelFlags>(model, nullptr)});
}

SharedEntry entry_for(torch::optim::Optimizer& optimizer) {
  adapter_of(optimizer);  // Making the adapter records the options that the optimizer was built with.
  return std::make_shared<Entry>(Entry{.kind = "an optimizer", .optimizer = &optimizer});
}

SharedEntry entry_for(GradScaler& scaler) {
  const auto check_ready = [&scaler](const char* call) {
    TORCH_CHECK(!loss_scale_of(scaler).is_inside_an_iteration(), "ampguard: ", call,
                "() in the middle of a scaler's iteration; call its update() first");
  };
  return std::make_shared<Entry>(Entry{.kind = "a scaler",
                                       .part = make_part(save_scaler, check_scaler, std::ref(loss_scale_of(scaler))),
                                       .prepare = check_ready,
                                       .device = loss_scale_of(scaler).device()});
}

SharedEntry entry_for(torch::optim::LRScheduler& scheduler) {
  return std::make_shared<Entry>(
      Entry{.kind = "a scheduler", .part = make_part(save_scheduler, check_scheduler, &scheduler)});
}

SharedEntry entry_for(Stateful& object) {
  return per_rank_entry(
      "a Stateful", [&object](const StateWriter& out) { out.add(object.state_dict()); },
      [&object](const StateReader& in) { return check_stateful(object, in); });
}

SharedEntry entry_for(WeightAverage& average) {
  return per_rank_entry(
      "an average",
      [&average](const StateWriter& out) {
        int64_t count = average.count();
        out.add(Counts{{"count", &count}});
        out.in("weights").add(average.weights());
      },
      [&average](const StateReader& in) -> Part::Restore {
        int64_t count = 0;
        in.read({{"count", &count}});
        const auto unsplit = std::make_shared<Shards>();
        return
            [&average, unsplit, load = check_average(in.in("weights"), count, *unsplit, at::kCPU)] { load(average); };
      });
}

SharedEntry entry_for(at::Generator& generator) {
  return per_rank_entry(
      "a generator", [&generator](const StateWriter& out) { out.add("state", generator.get_state()); },
      [&generator](const StateReader& in) -> Part::Restore {
        generator.clone().set_state(in.tensor("state"));
        return [&generator, state = in.tensor("state")] { generator.set_state(state); };
      });
}

SharedEntry entry_for(at::Tensor& tensor) {
  return per_rank_entry(
      "a tensor", [&tensor](const StateWriter& out) { out.add(Tensors{tensor}); },
      [&tensor](const StateReader& in) -> Part::Restore {
        if (!tensor.defined() || !in.has("0"))
          return [&tensor, saved = in.has("0") ? in.tensor("0") : at::Tensor()] { tensor = saved; };
        const at::Tensor saved = in.deferred_tensor(
            "0", tensor.requires_grad() ? tensor.sizes() : in.deferred_tensor("0").sizes(), tensor.scalar_type());
        const at::Tensor fitted = fit_for(tensor, saved);
        // Two variables may begin as one tensor, as an LSTM's states often do. If the restore of the other one has
        // overwritten these values, this variable gets a tensor of its own.
        const auto unshare = [&tensor, fitted] {
          if (tensor.layout() != at::kStrided || is_sole_owner(tensor)) return;
          const at::Tensor values = fetched(fitted).to(tensor.device());
          if (differ(tensor.detach(), values)) tensor = values.clone().set_requires_grad(tensor.requires_grad());
        };
        in.context().last.emplace_back(unshare);
        return [&tensor, fitted] { overwrite_buffer(tensor, fitted); };
      });
}

SharedEntry entry_for(std::string& text) {
  return per_rank_entry(
      "a string", [&text](const StateWriter& out) { out.add_text("text", text); },
      [&text](const StateReader& in) -> Part::Restore { return [&text, saved = in.text("text")] { text = saved; }; });
}

SharedEntry entry_for(std::function<at::Scalar()> get, std::function<void(const at::Scalar&)> set) {
  const at::ScalarType type = get().type();
  return per_rank_entry(
      "a number", [get, type](const StateWriter& out) { out.add("value", at::scalar_tensor(get(), type)); },
      [set, type](const StateReader& in) -> Part::Restore {
        return [set, saved = in.tensor("value", {}, type).item()] { set(saved); };
      });
}

}  // namespace internal

Checkpoint::Checkpoint() : Checkpoint(CheckpointOptions()) {}

Checkpoint::Checkpoint(const CheckpointOptions& options)
    : generators_(std::make_shared<internal::Generators>()), options_(options) {}

Checkpoint& Checkpoint::add_entry(const std::string& name, internal::SharedEntry entry) {
  TORCH_CHECK_VALUE(!name.empty() && !name.starts_with('.') && name.find('/') == std::string::npos && name != "sparse",
                    "ampguard: a checkpoint's part cannot be named '", name,
                    "'. A name has no slash, does not begin with a dot, and is neither empty nor 'sparse'.");
  TORCH_CHECK_VALUE(std::ranges::none_of(entries_, [&](const auto& other) { return other.first == name; }),
                    "ampguard: the checkpoint already has a part '", name, "'");
  TORCH_CHECK_VALUE(!options_.leave_out_frozen || !entry->holds_frozen, "ampguard: the Trainer '", name,
                    "' needs leave_out_frozen too, because it records its model's base when it is built");
  if (options_.leave_out_frozen && entry->model != nullptr) {
    internal::Entry with_base = *entry;
    with_base.base = std::make_shared<internal::FrozenBase>(*entry->model);
    entry = std::make_shared<internal::Entry>(std::move(with_base));
  }
  entries_.emplace_back(name, entry);
  // An optimizer that had begun before it met a model here may have trained what is now frozen in that model.
  for (const auto& [other_name, other] : entries_) {
    for (const auto& [model, optimizer] : {std::pair(entry, other), std::pair(other, entry)}) {
      if (model->base && optimizer->optimizer != nullptr && internal::FrozenBase::has_begun(*optimizer->optimizer))
        model->base->forget();
    }
  }
  return *this;
}

}  // namespace ampguard

#include "ampguard/checkpoint/checkpoint.h"

#include "ampguard/checkpoint/internal/entries.h"
#include "ampguard/checkpoint/internal/generators.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/distributed/internal/rule_book.h"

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

// The program's own state may differ from rank to rank, as a place in its data does. A rank saves its own only if so.
SharedEntry member_of(const char* kind, const PartFrom::Save& save, const PartFrom::Check& check) {
  const auto part_for = [=](ControlPlane& control_plane) {
    const auto save_mine = [=, &control_plane](const StateWriter& out) {
      NamedTensors mine;
      save(StateWriter(mine));
      out.add(mine);
      if (control_plane.size() == 1) return;
      const std::vector<uint64_t> each = control_plane.exchange(Call::kSave, checksum_of(mine));
      if (each[control_plane.rank()] != each[0]) out.own().add(mine);
    };
    const auto check_mine = [=](const StateReader& in) {
      in.all_unread();
      const bool differs = std::ranges::any_of(in.ranks(), [](const StateReader& rank) { return !rank.is_empty(); });
      if (differs && !in.has_same_ranks())
        in.differs(&LoadOptions::other_parts,
                   "its '" + in.name() + "' differed between the ranks, and now there is another number of them",
                   "all get rank 0's");
      return check(in.has_same_ranks() && !in.own().is_empty() ? in.own() : in);
    };
    return std::make_shared<PartFrom>(save_mine, check_mine);
  };
  return std::make_shared<Entry>(Entry{.kind = kind, .part_for = part_for});
}

}  // namespace

SharedEntry entry_for(torch::nn::Module& model) {
  return std::make_shared<Entry>(
      Entry{.kind = "a model", .model = &model, .switches = std::make_shared<Switches>(model, nullptr)});
}

SharedEntry entry_for(torch::optim::Optimizer& optimizer) {
  adapter_of(optimizer);  // It notes the options that the optimizer was built with.
  return std::make_shared<Entry>(Entry{.kind = "an optimizer", .optimizer = &optimizer});
}

SharedEntry entry_for(GradScaler& scaler) {
  const auto check_ready = [&scaler](const char* call) {
    TORCH_CHECK(!loss_scale_of(scaler).is_inside_an_iteration(), "ampguard: ", call,
                "() in the middle of a scaler's iteration; call its update() first");
  };
  return std::make_shared<Entry>(Entry{.kind = "a scaler",
                                       .part_for = always(std::make_shared<ScalerState>(loss_scale_of(scaler))),
                                       .prepare = check_ready,
                                       .device = loss_scale_of(scaler).device()});
}

SharedEntry entry_for(torch::optim::LRScheduler& scheduler) {
  return std::make_shared<Entry>(
      Entry{.kind = "a scheduler", .part_for = always(std::make_shared<SchedulerState>(&scheduler))});
}

SharedEntry entry_for(Stateful& object) {
  return member_of(
      "a Stateful", [&object](const StateWriter& out) { out.add(object.state_dict()); },
      [&object](const StateReader& in) { return StatefulState(object).check(in); });
}

SharedEntry entry_for(WeightAverage& average) {
  return member_of(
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
  return member_of(
      "a generator", [&generator](const StateWriter& out) { out.add("state", generator.get_state()); },
      [&generator](const StateReader& in) -> Part::Restore {
        generator.clone().set_state(in.any("state"));
        return [&generator, state = in.any("state")] { generator.set_state(state); };
      });
}

SharedEntry entry_for(at::Tensor& tensor) {
  return member_of(
      "a tensor", [&tensor](const StateWriter& out) { out.add(Tensors{tensor}); },
      [&tensor](const StateReader& in) -> Part::Restore {
        if (!tensor.defined() || !in.has("0"))
          return [&tensor, saved = in.has("0") ? in.any("0") : at::Tensor()] { tensor = saved; };
        const at::Tensor saved =
            in.unread("0", tensor.requires_grad() ? tensor.sizes() : in.unread("0").sizes(), tensor.scalar_type());
        const at::Tensor fitted = fit_for(tensor, saved);
        // Two variables may begin as one tensor, as an LSTM's states often do, and then the second has overwritten the
        // first.
        const auto part_ways = [&tensor, fitted] {
          if (tensor.layout() != at::kStrided || is_sole_owner(tensor)) return;
          const at::Tensor values = fetched(fitted).to(tensor.device());
          if (differ(tensor.detach(), values)) tensor = values.clone().set_requires_grad(tensor.requires_grad());
        };
        in.loading().last.emplace_back(part_ways);
        return [&tensor, fitted] { overwrite_buffer(tensor, fitted); };
      });
}

SharedEntry entry_for(std::string& text) {
  return member_of(
      "a string", [&text](const StateWriter& out) { out.add_text("text", text); },
      [&text](const StateReader& in) -> Part::Restore { return [&text, saved = in.text("text")] { text = saved; }; });
}

SharedEntry entry_for(std::function<at::Scalar()> get, std::function<void(const at::Scalar&)> set) {
  const at::ScalarType type = get().type();
  return member_of(
      "a number", [get, type](const StateWriter& out) { out.add("value", at::scalar_tensor(get(), type)); },
      [set, type](const StateReader& in) -> Part::Restore {
        return [set, saved = in.required("value", {}, type).item()] { set(saved); };
      });
}

}  // namespace internal

Checkpoint::Checkpoint() : generators_(std::make_shared<internal::Generators>()) {}

Checkpoint& Checkpoint::add_entry(const std::string& name, internal::SharedEntry entry) {
  TORCH_CHECK_VALUE(!name.empty() && !name.starts_with('.') && name.find('/') == std::string::npos && name != "sparse",
                    "ampguard: a checkpoint's part cannot be named '", name,
                    "'. A name has no slash, does not begin with a dot, and is neither empty nor 'sparse'.");
  TORCH_CHECK_VALUE(std::ranges::none_of(entries_, [&](const auto& other) { return other.first == name; }),
                    "ampguard: the checkpoint already has a part '", name, "'");
  entries_.emplace_back(name, std::move(entry));
  return *this;
}

void Checkpoint::save(const std::filesystem::path& path) const { internal::Entries(*this).save_to(path); }

LoadReport Checkpoint::load(const std::filesystem::path& path, const LoadOptions& options) const {
  return internal::Entries(*this).load_from(path, options);
}

}  // namespace ampguard

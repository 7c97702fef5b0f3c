#include "ampguard/state/checkpoint.h"

#include "ampguard/base/internal/snapshots.h"
#include "ampguard/state/internal/file.h"
#include "ampguard/state/internal/members.h"

namespace ampguard {
namespace internal {
namespace {

SharedMember member_of(const char* kind, PartFrom::Save save, PartFrom::Check check) {
  return std::make_shared<Member>(
      Member{.kind = kind, .part = std::make_shared<PartFrom>(std::move(save), std::move(check))});
}

// The default generators come first, so that a Trainer's own state of each rank wins over them.
PartFrom with_generators(Members& members) {
  return {[&members](const StateWriter& out) {
            out.in(".random").add(RandomSnapshot(members.device()).saved());
            members.save(out);
          },
          [&members](const StateReader& in) -> Part::Restore {
            TORCH_CHECK_VALUE(in.has(".random/0"),
                              "it was not saved by a Checkpoint; load a Trainer's file with Trainer::load()");
            return [random = RandomSnapshot(members.device(), in.in(".random").numbered()), rest = members.check(in)] {
              random.restore();
              rest();
            };
          }};
}

}  // namespace

SharedMember member_for(torch::nn::Module& model) {
  return std::make_shared<Member>(Member{.kind = "a model", .model = &model});
}

SharedMember member_for(torch::optim::Optimizer& optimizer) {
  return std::make_shared<Member>(Member{.kind = "an optimizer", .optimizer = &optimizer});
}

SharedMember member_for(GradScaler& scaler) {
  return std::make_shared<Member>(Member{.kind = "a scaler", .scaler = &scaler});
}

SharedMember member_for(torch::optim::LRScheduler& scheduler) {
  return std::make_shared<Member>(Member{.kind = "a scheduler", .part = std::make_shared<SchedulerState>(&scheduler)});
}

SharedMember member_for(Stateful& object) {
  return std::make_shared<Member>(Member{.kind = "a Stateful", .part = std::make_shared<StatefulState>(object)});
}

SharedMember member_for(WeightAverage& average) {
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

SharedMember member_for(at::Generator& generator) {
  return member_of(
      "a generator", [&generator](const StateWriter& out) { out.add("state", generator.get_state()); },
      [&generator](const StateReader& in) -> Part::Restore {
        generator.clone().set_state(in.any("state"));
        return [&generator, state = in.any("state")] { generator.set_state(state); };
      });
}

SharedMember member_for(at::Tensor& tensor) {
  return member_of(
      "a tensor", [&tensor](const StateWriter& out) { out.add(Tensors{tensor}); },
      [&tensor](const StateReader& in) -> Part::Restore {
        if (!tensor.defined() || !in.has("0"))
          return [&tensor, saved = in.has("0") ? in.any("0") : at::Tensor()] { tensor = saved; };
        const at::Tensor saved =
            in.unread("0", tensor.requires_grad() ? tensor.sizes() : in.unread("0").sizes(), tensor.scalar_type());
        return [&tensor, fitted = fit_for(tensor, saved)] { overwrite_buffer(tensor, fitted); };
      });
}

SharedMember member_for(std::string& text) {
  return member_of(
      "a string", [&text](const StateWriter& out) { out.add_text("text", text); },
      [&text](const StateReader& in) -> Part::Restore { return [&text, saved = in.text("text")] { text = saved; }; });
}

SharedMember member_for(std::function<at::Scalar()> get, std::function<void(const at::Scalar&)> set) {
  const at::ScalarType type = get().type();
  return member_of(
      "a number", [get, type](const StateWriter& out) { out.add("value", at::scalar_tensor(get(), type)); },
      [set, type](const StateReader& in) -> Part::Restore {
        return [set, saved = in.required("value", {}, type).item()] { set(saved); };
      });
}

}  // namespace internal

Checkpoint& Checkpoint::add_member(const std::string& name, internal::SharedMember member) {
  TORCH_CHECK_VALUE(!name.empty() && !name.starts_with('.') && name.find('/') == std::string::npos && name != "sparse",
                    "ampguard: a checkpoint's part cannot be named '", name,
                    "'. A name has no slash, does not begin with a dot, and is neither empty nor 'sparse'.");
  TORCH_CHECK_VALUE(std::ranges::none_of(members_, [&](const auto& other) { return other.first == name; }),
                    "ampguard: the checkpoint already has a part '", name, "'");
  members_.emplace_back(name, std::move(member));
  return *this;
}

void Checkpoint::save(const std::filesystem::path& path) const {
  internal::Meetings alone;
  internal::Members members(*this, alone);
  internal::PartFrom whole = internal::with_generators(members);
  internal::save_file(path, members.meetings(), whole);
}

LoadReport Checkpoint::load(const std::filesystem::path& path, const LoadOptions& options) const {
  internal::Meetings alone;
  internal::Members members(*this, alone);
  internal::PartFrom whole = internal::with_generators(members);
  return internal::load_file(path, members.meetings(), whole, options);
}

}  // namespace ampguard

#include "ampguard/checkpoint/internal/saved_order.h"

#include <deque>
#include <map>
#include <regex>

#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {
namespace {

// This maps each saved position to the one that its tensor has now.
using Moves = std::map<std::string, std::string>;

// A tied parameter goes by the least of its names, because which of them comes first depends on the order.
NamedPositions places_of(const NamedTensors& by_position, const NamedTensors& known) {
  std::unordered_map<const void*, std::string> names;
  for (const auto& item : known) {
    std::string& name = names[identity_of(*item)];
    if (name.empty() || item.key() < name) name = item.key();
  }
  NamedPositions places;
  for (const auto& item : by_position) places.push_back({.position = item.key(), .name = names[identity_of(*item)]});
  return places;
}

void save_places(const NamedPositions& places, const StateWriter& out) {
  if (std::ranges::all_of(places, &std::string::empty, &NamedPosition::name)) return;
  std::vector<std::string> positions;
  std::vector<std::string> names;
  for (const NamedPosition& place : places) {
    positions.push_back(place.position);
    names.push_back(place.name);
  }
  out.add_names("positions", positions);
  out.add_names("names", names);
}

NamedPositions read_places(const StateReader& in) {
  if (!in.has("names")) return {};
  const std::vector<std::string> positions = in.names("positions");
  const std::vector<std::string> names = in.names("names");
  TORCH_CHECK_VALUE(positions.size() == names.size(), "its '", in.name(), "' has names and positions that disagree");
  NamedPositions places;
  for (const std::string& name : names) places.push_back({.position = positions[places.size()], .name = name});
  return places;
}

bool are_of_one_model(const std::string& name, const std::string& other) {
  return !name.empty() && other.starts_with(name.substr(0, name.find('/')) + "/");
}

// The result is empty if nothing has moved. Tensors that have no name on both sides are matched in their order.
Moves moves_between(const NamedPositions& saved, const NamedPositions& now, const std::string& part) {
  std::map<std::string, std::string> positions;
  for (const NamedPosition& place : now) positions[place.name] = place.position;
  positions.erase("");
  std::unordered_set<std::string> saved_names;
  for (const NamedPosition& place : saved) saved_names.insert(place.name);
  std::deque<NamedPosition> unmatched;
  for (const NamedPosition& place : now) {
    if (place.name.empty() || !saved_names.contains(place.name)) unmatched.push_back(place);
  }
  Moves moves;
  bool any_has_moved = false;
  for (const NamedPosition& place : saved) {
    std::string& position = moves[place.position];
    if (positions.contains(place.name)) {
      position = positions[place.name];
    } else if (unmatched.empty()) {
      position = "former " + place.position;  // No tensor has this position, so the part finds no place for its state.
      continue;
    } else {
      TORCH_CHECK_VALUE(!are_of_one_model(place.name, unmatched.front().name), "its '", part, "' was saved for '",
                        place.name, "', and here it has '", unmatched.front().name,
                        "' instead. Give the optimizer the parameters that it had, or load only the weights.");
      position = unmatched.front().position;
      unmatched.pop_front();
    }
    any_has_moved = any_has_moved || position != place.position;
  }
  return any_has_moved ? moves : Moves();
}

std::string moved_key(const std::string& key, const std::vector<std::string>& stems, const Moves& moves) {
  for (const std::string& stem : stems) {
    if (!key.starts_with(stem)) continue;
    const size_t end = std::min(key.find('/', stem.size()), key.size());
    const auto move = moves.find(key.substr(stem.size(), end - stem.size()));
    if (move != moves.end()) return stem + move->second + key.substr(end);
  }
  return key;
}

Part::Restore check_in_this_order(const SharedPart& part, const PositionalKeys& keys, const StateReader& in) {
  const NamedPositions saved = read_places(in.in(keys.order_key));
  const Moves moves = saved.empty() ? Moves() : moves_between(saved, keys.places(), in.name());
  if (moves.empty()) return part->check(in);
  for (const NamedPosition& place : saved) {
    TORCH_CHECK_VALUE(!in.has(keys.opaque_key) || moves.at(place.position) == place.position, "its '", in.name(),
                      "' is of a class whose state cannot be put in another order, and its parameter ", place.position,
                      " was '", place.name, "'. Give the optimizer its parameters in the order that they had.");
  }
  NamedTensors state;
  const auto add_moved = [&](const StateReader& from, const StateWriter& to) {
    for (const auto& item : from.deferred_tensors()) {
      if (!item.key().starts_with(keys.order_key + "/")) to.add(moved_key(item.key(), keys.stems, moves), *item);
    }
  };
  add_moved(in, StateWriter(state).in(in.name()));
  for (int rank = 0; const StateReader& own : in.ranks())
    add_moved(own, StateWriter(state, rank++).in(in.name()).own());
  // Each reader has a context of its own, so this one borrows the load's.
  const StateReader reader(state, "it");
  std::swap(reader.context(), in.context());
  const ScopeGuard give_back([&] { std::swap(reader.context(), in.context()); });
  Part::Restore restore = part->check(reader.in(in.name()));
  reader.check_all_used();
  return restore;
}

}  // namespace

NamedPositions numbered_parameters(const OptimizerAdapter& adapter, const NamedTensors& known) {
  NamedTensors numbered;
  StateWriter(numbered).add(parameters_of(adapter.optimizer()));
  return places_of(numbered, known);
}

NamedPositions unnamed_parameters(OptimizerAdapter& adapter, const NamedTensors& known) {
  if (!adapter.is_fused()) return {};
  const std::regex positional(R"(group\d+\.parameter\d+)");
  const SharedNames names = adapter.names();
  NamedTensors unnamed;
  for (size_t index = 0; const at::Tensor& parameter : parameters_of(adapter.optimizer())) {
    const std::string& name = names->at(index++);
    if (std::regex_match(name, positional)) unnamed.insert(name, parameter);
  }
  return places_of(unnamed, known);
}

SharedPart keyed_by_position(const SharedPart& part, const PositionalKeys& keys) {
  const auto save = [part, keys](const StateWriter& out) {
    part->save(out);
    save_places(keys.places(), out.in(keys.order_key));
  };
  return make_part(save, std::bind_front(check_in_this_order, part, keys));
}

}  // namespace ampguard::internal

#include "ampguard/core/internal/state.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <sstream>

namespace ampguard::internal {

void StateWriter::add(const NamedTensors& tensors) const {
  for (const auto& item : tensors) add(item.key(), *item);
}

void StateWriter::add(const Counts& counts) const {
  for (const auto& [key, count] : counts) add(key, at::scalar_tensor(*count, at::kLong));
}

void StateWriter::add(const Tensors& tensors) const {
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].defined()) add(std::to_string(index), tensors[index]);
  }
}

void StateWriter::add_text(const std::string& key, const std::string& text) const {
  add(key, at::tensor(std::vector<uint8_t>(text.begin(), text.end()), at::kByte));
}

void StateWriter::add_names(const std::string& key, const std::vector<std::string>& names) const {
  std::string text;
  for (const std::string& name : names) text.append(name).push_back('\0');
  add_text(key, text);
}

void StateWriter::add_numbers(const std::string& key, const std::vector<double>& numbers) const {
  add(key, at::tensor(numbers, at::kDouble));
}

void StateWriter::add_weight(const std::string& key, double weight) const {
  add(key, at::scalar_tensor(weight, weight == std::floor(weight) && weight < 0x1p53 ? at::kLong : at::kDouble));
}

// A reader shares this with all readers that are made from it.
struct StateReader::Shared {
  // The index is built when it is first needed, because the state may be filled after the reader is made.
  const std::map<std::string_view, size_t>& index_of(const NamedTensors& state) {
    for (size_t place = index.size(); place < state.size(); ++place) index[state[place].key()] = place;
    return index;
  }

  LoadContext context;
  std::unordered_map<std::string, at::Tensor> used;  // An entry's tensor is defined once it has been fetched.
  std::map<std::string_view, size_t> index;
};

StateReader::StateReader(const NamedTensors& state, std::string what)
    : state_(state), what_(std::move(what)), shared_(std::make_shared<Shared>()) {}

LoadContext& StateReader::context() const { return shared_->context; }

StateReader StateReader::at_prefix(std::string prefix) const {
  StateReader other = *this;
  other.prefix_ = std::move(prefix);
  return other;
}

std::vector<StateReader> StateReader::ranks() const {
  std::vector<StateReader> each;
  each.reserve(context().ranks_that_saved);
  for (int rank = 0; rank < context().ranks_that_saved; ++rank)
    each.push_back(at_prefix(prefix_of_rank(rank) + prefix_));
  return each;
}

std::string StateReader::name() const {
  std::string name;
  std::istringstream words(prefix_);
  for (std::string word; std::getline(words, word, '/');) {
    if (!word.starts_with('.')) name += (name.empty() ? "" : "/") + word;
  }
  return name;
}

void StateReader::accept_difference(bool LoadOptions::* option, const std::string& how,
                                    const std::string& outcome) const {
  const std::array options = {std::pair(&LoadOptions::other_precision, "other_precision"),
                              std::pair(&LoadOptions::other_accumulation, "other_accumulation"),
                              std::pair(&LoadOptions::other_rates, "other_rates"),
                              std::pair(&LoadOptions::other_groups, "other_groups"),
                              std::pair(&LoadOptions::other_parts, "other_parts")};
  for (const auto& [each, its_name] : options) {
    TORCH_CHECK_VALUE(each != option || allowed().*option, how, ". To go on all the same, load it with ", its_name,
                      ".");
  }
  report_change(how + "; " + outcome);
}

bool StateReader::is_empty() const {
  const auto& index = shared_->index_of(state_);
  const auto first = index.lower_bound(prefix_);
  return first == index.end() || !first->first.starts_with(prefix_);
}

at::Tensor StateReader::deferred_tensor(const std::string& key) const {
  TORCH_CHECK_VALUE(has(key), what_, " has no '", prefix_, key, "'");
  shared_->used.try_emplace(prefix_ + key);
  return state_[prefix_ + key];
}

at::Tensor StateReader::deferred_tensor(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) const {
  at::Tensor found = deferred_tensor(key);
  TORCH_CHECK_VALUE(found.sizes() == sizes && found.scalar_type() == type, what_, "'s '", prefix_, key, "' is ",
                    found.scalar_type(), found.sizes(), ", not ", type, sizes);
  return found;
}

NamedTensors StateReader::deferred_tensors() const {
  const auto& index = shared_->index_of(state_);
  std::vector<size_t> places;
  for (auto each = index.lower_bound(prefix_); each != index.end() && each->first.starts_with(prefix_); ++each)
    places.push_back(each->second);
  std::ranges::sort(places);
  NamedTensors found;
  for (const size_t place : places) {
    const std::string key = state_[place].key().substr(prefix_.size());
    found.insert(key, deferred_tensor(key));
  }
  return found;
}

at::Tensor StateReader::tensor(const std::string& key) const {
  const at::Tensor found = deferred_tensor(key);
  at::Tensor& values = shared_->used[prefix_ + key];
  if (!values.defined()) values = fetched(found);
  return values;
}

at::Tensor StateReader::tensor(const std::string& key, at::IntArrayRef sizes, at::ScalarType type) const {
  deferred_tensor(key, sizes, type);  // The sizes and the type are checked before any value is fetched.
  return tensor(key);
}

NamedTensors StateReader::tensors() const {
  NamedTensors found = deferred_tensors();
  for (auto& item : found) *item = tensor(item.key());
  return found;
}

Tensors StateReader::numbered() const {
  Tensors found;
  while (has(std::to_string(found.size()))) found.push_back(tensor(std::to_string(found.size())));
  return found;
}

double StateReader::weight(const std::string& key) const {
  const auto weight = tensor(key, {}, tensor(key).scalar_type()).item<double>();
  TORCH_CHECK_VALUE(weight >= 0, what_, "'s '", prefix_, key, "' is negative");
  return weight;
}

std::string StateReader::text(const std::string& key) const {
  const at::Tensor bytes = tensor(key, {tensor(key).numel()}, at::kByte).contiguous();
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

std::vector<std::string> StateReader::names(const std::string& key) const {
  std::vector<std::string> names;
  std::istringstream all(text(key));
  for (std::string name; std::getline(all, name, '\0');) names.push_back(name);
  return names;
}

std::vector<double> StateReader::numbers(const std::string& key) const {
  const at::Tensor values = tensor(key, {tensor(key).numel()}, at::kDouble).contiguous();
  return {values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel()};
}

void StateReader::read(const Counts& counts) const {
  for (const auto& [key, count] : counts) {
    *count = tensor(key, {}, at::kLong).item<int64_t>();
    TORCH_CHECK_VALUE(*count >= 0, what_, "'s '", prefix_, key, "' is negative");
  }
}

void StateReader::read_if_there(Counts counts) const {
  std::erase_if(counts, [&](const auto& count) { return !has(count.first); });
  read(counts);
}

void StateReader::check_all_used() const {
  for (const auto& item : state_) {
    TORCH_CHECK_VALUE(shared_->used.contains(item.key()) || item.key().starts_with(".rank/"), what_, " has '",
                      item.key(), "', which there is no place for here");
  }
}

}  // namespace ampguard::internal

#include "ampguard/optim/parameter_groups.h"

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/normalization.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/modules.h"

namespace ampguard {
namespace {

// These are the numbers that the `#`s of a pattern stand for in one name.
using LayerNumbers = std::vector<int64_t>;

std::optional<LayerNumbers> match_name(std::string_view pattern, std::string_view name) {
  if (pattern.empty()) return name.empty() || name.front() == '.' ? std::optional(LayerNumbers()) : std::nullopt;
  const std::string_view rest = pattern.substr(1);
  if (pattern.front() == '*') {
    for (size_t skipped = 0; skipped <= name.size(); ++skipped) {
      if (auto numbers = match_name(rest, name.substr(skipped))) return numbers;
    }
    return std::nullopt;
  }
  if (pattern.front() != '#')
    return name.starts_with(pattern.front()) ? match_name(rest, name.substr(1)) : std::nullopt;
  const std::string digits(name.substr(0, name.find_first_not_of("0123456789")));
  auto numbers = digits.empty() ? std::nullopt : match_name(rest, name.substr(digits.size()));
  if (numbers) numbers->insert(numbers->begin(), std::strtoll(digits.c_str(), nullptr, 10));
  return numbers;
}

// A match is the position of a pattern in its list, and the numbers that it found. Matches sort as layers do.
using PatternMatch = std::pair<size_t, LayerNumbers>;

// Maps each name to the first of `patterns` that it matches.
std::map<std::string, PatternMatch> first_matches(const NamedTensors& parameters,
                                                  const std::vector<std::string>& patterns, const char* option) {
  std::map<std::string, PatternMatch> matches;
  for (size_t index = 0; index < patterns.size(); ++index) {
    const std::string& pattern = patterns[index];
    for (size_t start = 0, end = 0; start <= pattern.size(); start = end + 1) {
      end = std::min(pattern.find('|', start), pattern.size());
      const std::string alternative = pattern.substr(start, end - start);
      bool has_matched = false;
      for (const auto& item : parameters) {
        const std::optional<LayerNumbers> numbers = match_name(alternative, item.key());
        if (numbers) matches.emplace(item.key(), PatternMatch(index, *numbers));
        has_matched = has_matched || numbers;
      }
      TORCH_CHECK_VALUE(has_matched, "ampguard: the pattern '", alternative, "' in ", option, " matches no parameter",
                        parameters.is_empty() ? "" : ". The names are like '" + parameters.front().key() + "'.");
    }
  }
  return matches;
}

// Maps each parameter's identity_of() to the earliest match of any of its names.
std::unordered_map<const void*, PatternMatch> by_parameter(const NamedTensors& parameters,
                                                           const std::map<std::string, PatternMatch>& matches) {
  std::unordered_map<const void*, PatternMatch> earliest;
  for (const auto& [name, match] : matches) {
    PatternMatch& kept = earliest.emplace(internal::identity_of(parameters[name]), match).first->second;
    kept = std::min(kept, match);
  }
  return earliest;
}

// Maps each parameter that is in a layer to the power of `layer_decay` that it gets.
std::unordered_map<const void*, int64_t> layer_depths(const NamedTensors& parameters, const GroupingOptions& options) {
  AMPGUARD_CHECK_OPTION(options.layer_decay > 0 && options.layer_decay <= 1, "layer_decay", options.layer_decay,
                        "above 0 and at most 1");
  TORCH_CHECK_VALUE(options.layer_decay == 1 || !options.layers.empty(), "ampguard: layer_decay needs `layers`");
  const auto matches = first_matches(parameters, options.layers, "layers");
  std::set<PatternMatch> layers;
  for (const auto& [name, match] : matches) layers.insert(match);
  for (size_t index = 0; index < options.layers.size(); ++index) {
    TORCH_CHECK_VALUE(std::ranges::count(layers, index, &PatternMatch::first) > 0, "ampguard: the pattern '",
                      options.layers[index], "' in layers has no effect, because earlier ones take all its matches");
  }
  std::unordered_map<const void*, int64_t> depths;
  for (const auto& [identity, match] : by_parameter(parameters, matches))
    depths[identity] = std::distance(layers.find(match), layers.end());
  return depths;
}

bool is_named_bias(const std::string& name) { return name == "bias" || name.ends_with(".bias"); }

// The module of a script has no C++ type of its own, but it has the name of its class in Python.
bool holds_no_linear_map(torch::nn::Module& module) {
  const std::string& name = module.name();
  return module.as<torch::nn::Embedding>() != nullptr || module.as<torch::nn::EmbeddingBag>() != nullptr ||
         module.as<torch::nn::LayerNorm>() != nullptr || name.ends_with("Embedding") ||
         name.ends_with("EmbeddingBag") || name.ends_with("Norm");
}

}  // namespace

ParameterGroups group_parameters(const NamedTensors& parameters, const GroupingOptions& options) {
  std::vector<std::string> patterns;
  patterns.reserve(options.by_name.size());
  for (const auto& [pattern, its_options] : options.by_name) patterns.push_back(pattern);
  const auto entries = by_parameter(parameters, first_matches(parameters, patterns, "by_name"));
  auto undecayed = by_parameter(parameters, first_matches(parameters, options.no_decay, "no_decay"));
  auto depths = layer_depths(parameters, options);
  for (const auto& item : parameters) {
    TORCH_CHECK_VALUE(item->defined(), "ampguard: parameter '", item.key(), "' is undefined");
    if (!options.decay_vectors && (item->dim() < 2 || is_named_bias(item.key())))
      undecayed.try_emplace(internal::identity_of(*item));
  }

  // The key is the depth, the entry of `by_name` or else -1, and whether there is no decay.
  std::map<std::tuple<int64_t, int64_t, bool>, NamedTensors> sorted;
  std::unordered_set<const void*> seen;
  for (const auto& item : parameters) {
    const void* identity = internal::identity_of(*item);
    if (!seen.insert(identity).second) continue;
    const int64_t entry = entries.contains(identity) ? static_cast<int64_t>(entries.at(identity).first) : -1;
    sorted[{depths[identity], entry, undecayed.contains(identity)}].insert(item.key(), *item);
  }

  ParameterGroups groups;
  std::set<int64_t> used;
  std::set<int64_t> decaying;
  for (const auto& [key, members] : sorted) {
    const auto [depth, entry, has_no_decay] = key;
    GroupOptions its_options = entry < 0 ? GroupOptions() : options.by_name[entry].second;
    if (has_no_decay) its_options.weight_decay = 0;
    groups.push_back(
        {.parameters = members, .options = its_options, .lr_factor = std::pow(options.layer_decay, depth)});
    used.insert(entry);
    if (!has_no_decay) decaying.insert(entry);
  }
  for (int64_t entry = 0; const auto& [pattern, its_options] : options.by_name) {
    TORCH_CHECK_VALUE(used.contains(entry), "ampguard: the pattern '", pattern,
                      "' in by_name has no effect, because earlier ones take all its matches");
    TORCH_CHECK_VALUE(decaying.contains(entry) || its_options.weight_decay.value_or(0) == 0,
                      "ampguard: the weight_decay of '", pattern,
                      "' in by_name has no effect, because all its matches are vectors, biases or in no_decay. To "
                      "decay vectors and biases, set decay_vectors.");
    ++entry;
  }
  return groups;
}

MuonSplit split_for_muon(ModuleRef model, const std::vector<std::string>& excluded) {
  const NamedTensors parameters = model->named_parameters();
  auto others = by_parameter(parameters, first_matches(parameters, excluded, "excluded"));
  for (torch::nn::Module* module : internal::all_modules(*model)) {
    const NamedTensors own = module->named_parameters(/*recurse=*/false);
    if (own.contains("weight") && holds_no_linear_map(*module))
      others.try_emplace(internal::identity_of(own["weight"]));
  }
  for (const auto& item : parameters) {
    if ((item->dim() != 2 && item->dim() != 4) || !item->is_floating_point() || is_named_bias(item.key()))
      others.try_emplace(internal::identity_of(*item));
  }
  // A tied parameter keeps all its names, so that a pattern of group_parameters() can still match any of them.
  MuonSplit split;
  for (const auto& item : parameters)
    (others.contains(internal::identity_of(*item)) ? split.rest : split.matrices).insert(item.key(), *item);
  return split;
}

}  // namespace ampguard

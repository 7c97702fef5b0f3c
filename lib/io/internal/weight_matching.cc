#include "ampguard/io/internal/weight_matching.h"

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/distributed/gathered.h"

namespace ampguard::internal {
namespace {

// LibTorch cannot compare 8-bit floats or most unsigned types, so they are converted first.
at::Tensor as_comparable(const at::Tensor& values) {
  const at::Tensor dense = values.detach().cpu().to_dense();
  if (dense.is_floating_point()) return dense.element_size() == 1 ? dense.to(at::kFloat) : dense;
  return dense.is_complex() ? dense : dense.to(at::kDouble);
}

bool equal_with_nan(const at::Tensor& a, const at::Tensor& b) {
  return a.eq(b).logical_or_(a.isnan().logical_and_(b.isnan())).all().item<bool>();
}

}  // namespace

bool is_under(const std::string& name, const std::vector<std::string>& prefixes) {
  return std::ranges::any_of(prefixes, [&](const std::string& prefix) {
    return name == prefix || name.starts_with(prefix.ends_with('.') ? prefix : prefix + '.');
  });
}

void check_fits(const std::string& name, const at::Tensor& values, at::ScalarType type) {
  if (values.scalar_type() == type) return;
  const auto is_packed = [](at::ScalarType each) { return each == at::ScalarType::Float4_e2m1fn_x2; };
  TORCH_CHECK_VALUE(
      !is_packed(type) && !is_packed(values.scalar_type()) && (!values.is_complex() || isComplexType(type)),
      "ampguard: '", name, "' is ", values.scalar_type(), ", which cannot become ", type);
  const at::Tensor before = as_comparable(values);
  const at::Tensor after = as_comparable(values.detach().cpu().to(type));
  // This type has no infinity, and LibTorch rounds whatever is larger to its largest number, 448.
  constexpr double kLastToRoundTo448 = 464;
  const bool saturates = type == at::kFloat8_e4m3fn && before.abs().gt(kLastToRoundTo448).any().item<bool>();
  TORCH_CHECK_VALUE(isFloatingType(type) || isComplexType(type)
                        ? after.isfinite().equal(before.isfinite()) && !saturates
                        : after.eq(before).all().item<bool>(),
                    "ampguard: '", name, "' has values that do not fit ", type);
}

WeightMatches match_weights(const torch::nn::Module& model, const NamedTensors& given,
                            const LoadWeightsOptions& options, LoadedWeights& unmatched) {
  const NamedTensors targets = named_state(model);
  std::unordered_map<std::string, std::string> given_as;
  WeightMatches matches;
  for (const auto& item : given) {
    const std::string name = options.rename ? options.rename(item.key()) : item.key();
    if (is_under(name, options.skip)) continue;
    const auto [first, is_unique] = given_as.emplace(name, item.key());
    TORCH_CHECK_VALUE(is_unique, "ampguard: '", first->second, "' and '", item.key(), "' are both renamed to '", name,
                      "'");
    const at::Tensor* target = targets.find(name);
    if (target == nullptr) {
      unmatched.unexpected.push_back(item.key());
      continue;
    }
    TORCH_CHECK_VALUE(item->defined(), "ampguard: the weights for '", name, "' are undefined");
    TORCH_CHECK_VALUE(item->sizes() == target->sizes(), "ampguard: '", name, "' is ", target->sizes(),
                      " in the model, but ", item->sizes(), " in the weights. Skip it to keep the model's.");
    check_fits(name, *item, target->scalar_type());
    const auto [place, is_new] = matches.emplace(identity_of(*target), WeightMatch{name, *target, item->detach()});
    const WeightMatch& tied = place->second;
    TORCH_CHECK_VALUE(is_new || equal_with_nan(as_comparable(*item), as_comparable(tied.values)), "ampguard: '",
                      tied.name, "' and '", name, "' are one tensor in the model, but differ in the weights");
  }
  for (const auto& item : targets) {
    if (!matches.contains(identity_of(*item)) && !is_under(item.key(), options.skip))
      unmatched.missing.push_back(item.key());
  }
  return matches;
}

WeightMatches match_subset(const torch::nn::Module& model, const NamedTensors& given) {
  LoadedWeights unmatched;
  WeightMatches matches = match_weights(model, given, {}, unmatched);
  TORCH_CHECK_VALUE(unmatched.unexpected.empty(), "ampguard: the model has no '", unmatched.unexpected.front(),
                    "'. Give the model to ema_weights() or master_weights() to get them under its names.");
  return matches;
}

void for_each_whole(torch::nn::Module& model, const std::function<void(const at::Tensor&)>& visit) {
  std::unordered_set<const void*> seen;
  for (const torch::nn::Module* module : all_modules(model)) {
    Tensors own = module->parameters(/*recurse=*/false);
    std::optional<Gathered> whole;
    if (!own.empty()) whole.emplace(*module);
    for (const at::Tensor& buffer : module->buffers(/*recurse=*/false)) own.push_back(buffer);
    for (const at::Tensor& tensor : own) {
      if (seen.insert(identity_of(tensor)).second) visit(tensor);
    }
  }
}

}  // namespace ampguard::internal

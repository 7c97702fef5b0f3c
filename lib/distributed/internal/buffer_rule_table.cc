#include "ampguard/distributed/internal/buffer_rule_table.h"

#include <ATen/TensorOperators.h>

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {
namespace {

bool ends_in(const std::string& name, const std::string& key) { return name == key || name.ends_with('.' + key); }

}  // namespace

BufferRuleTable::BufferRuleTable(const torch::nn::Module& model, BufferRules rules)
    : model_(model), rules_(std::move(rules)) {
  const std::vector<std::string> names = model.named_buffers().keys();
  for (const auto& rule : rules_) {
    TORCH_CHECK_VALUE(std::ranges::any_of(names, [&](const std::string& name) { return ends_in(name, rule.first); }),
                      "ampguard: there is a rule for '", rule.first, "', but the model has no such buffer");
  }
  for (const BufferInfo& buffer : buffers()) {
    if (buffer.lacks_rule || buffer.rule == BufferRule::kLocal) continue;
    TORCH_CHECK_VALUE(buffer.tensor.layout() == at::kStrided && !buffer.tensor.is_complex(), "ampguard: buffer '",
                      buffer.name, "' is sparse or complex, so its only rule is kLocal");
    TORCH_CHECK_VALUE(buffer.rule != BufferRule::kMean || buffer.tensor.is_floating_point(), "ampguard: buffer '",
                      buffer.name, "' is ", buffer.tensor.scalar_type(), ", which has no mean");
  }
}

std::vector<BufferInfo> BufferRuleTable::buffers() const {
  std::vector<BufferInfo> all;
  std::unordered_map<const void*, size_t> place_of;
  for (size_t index = 0; const auto& item : model_.named_buffers()) {
    const auto [place, is_new] = place_of.emplace(identity_of(*item), all.size());
    if (is_new) {
      const auto named = [&](const char* key) { return ends_in(item.key(), key); };
      const bool is_statistic = named("running_mean") || named("running_var") || named("num_batches_tracked");
      all.push_back({.name = item.key(),
                     .tensor = *item,
                     .index = index,
                     .rule = item->is_floating_point() ? BufferRule::kMean : BufferRule::kFirst,
                     .lacks_rule = !is_statistic});
    }
    for (size_t longest = 0; const auto& [key, rule] : rules_) {
      if (key.size() < longest || !ends_in(item.key(), key)) continue;
      longest = key.size();
      all[place->second].rule = rule;
      all[place->second].lacks_rule = false;
    }
    ++index;
  }
  return all;
}

void refuse_difference(const BufferInfo& buffer, const char* copies) {
  TORCH_CHECK(false, "ampguard: buffer '", buffer.name, "' differs between the ", copies,
              buffer.lacks_rule
                  ? " and has no rule. Give it a BufferRule in the option `buffers`: kMean, kSum, kMin, kMax, "
                    "kFirst, or kLocal for a cache."
                  : " in its size, so it cannot follow its rule. Give it the rule kLocal.");
}

at::Tensor combine(BufferRule rule, const Tensors& copies, const std::vector<double>& shares,
                   const at::Tensor& before) {
  const at::Tensor first = widened(copies.front());
  at::Tensor result = first;
  for (size_t index = 1; index < copies.size(); ++index) {
    const at::Tensor other = widened(copies[index]);
    // Adding differences keeps a value exactly if all copies agree on it, even if it is infinite.
    const auto change_from = [&](const at::Tensor& base) {
      return other.to(other.is_floating_point() ? other.scalar_type() : at::kLong)
          .sub(base.is_floating_point() ? base : base.to(at::kLong))
          .masked_fill(other == base, 0);
    };
    if (rule == BufferRule::kMean) result = result + change_from(first) * shares[index];
    if (rule == BufferRule::kSum) result = result + change_from(before);
    if (rule == BufferRule::kMin) result = result.minimum(other);
    if (rule == BufferRule::kMax) result = result.maximum(other);
  }
  return result;
}

bool differ(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() != b.sizes() || a.ne(b).logical_and(a.eq(a).logical_or(b.eq(b))).any().item<bool>();
}

}  // namespace ampguard::internal

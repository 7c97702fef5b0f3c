#include "harness/expect.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

namespace ampguard::harness {

const Observation& Expect::find_in(const Run& run, const std::string& name) {
  const auto found = run.observations().find(name);
  if (found == run.observations().end()) throw NotObserved("'" + name + "' was never observed");
  return found->second;
}

void Expect::judge(const std::string& name, const std::string& part, const std::string& detail, Where where) {
  ++comparisons_;
  if (detail.empty()) return;
  violations_.push_back({.observation = name,
                         .name = name_of_tensor(name, part),
                         .step = find(name).step,
                         .detail = detail,
                         .where = where});
}

void Expect::equal(const std::string& name, double expected, const Tolerance& tolerance, Where where) {
  equal(name, at::scalar_tensor(expected, at::kDouble), tolerance, where);
}

void Expect::equal(const std::string& name, const at::Tensor& expected, const Tolerance& tolerance, Where where) {
  equal(name, NamedTensors{{"", expected}}, tolerance, where);
}

void Expect::equal(const std::string& name, const NamedTensors& expected, const Tolerance& tolerance, Where where) {
  const NamedTensors& actual = seen(name);
  for (const auto& item : expected) {
    const at::Tensor* found = actual.find(item.key());
    judge(name, item.key(), testing::difference(found != nullptr ? *found : at::Tensor(), item.value(), tolerance),
          where);
  }
  for (const auto& item : actual) {
    if (expected.contains(item.key())) continue;
    judge(name, item.key(), "expected nothing, actual " + testing::preview(item.value()), where);
  }
}

void Expect::values(const std::string& name, const Values& expected, const Tolerance& tolerance, Where where) {
  for (const auto& item : seen(name)) {
    judge(name, item.key(), testing::difference(item->flatten(), at::tensor(expected, at::kDouble), tolerance), where);
  }
}

void Expect::each_element(const std::string& name, const std::string& wanted, Where where,
                          const std::function<at::Tensor(const at::Tensor&)>& holds) {
  for (const auto& item : seen(name)) {
    const bool good = holds(item->to(at::kDouble)).all().item<bool>();
    judge(name, item.key(), good ? "" : "expected " + wanted + ", actual " + testing::preview(item.value()), where);
  }
}

void Expect::below(const std::string& name, double limit, Where where) {
  each_element(name, c10::str("below ", limit), where, [&](const at::Tensor& values) { return values.lt(limit); });
}

void Expect::above(const std::string& name, double limit, Where where) {
  each_element(name, c10::str("above ", limit), where, [&](const at::Tensor& values) { return values.gt(limit); });
}

void Expect::finite(const std::string& name, Where where) {
  each_element(name, "finite values", where, [](const at::Tensor& values) { return values.isfinite(); });
}

}  // namespace ampguard::harness

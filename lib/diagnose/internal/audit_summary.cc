#include "ampguard/diagnose/internal/audit_summary.h"

#include <array>
#include <iomanip>
#include <map>

#include "ampguard/diagnose/internal/module_locator.h"
#include "ampguard/diagnose/internal/wording.h"

namespace ampguard::internal {
namespace {

std::string as_percentage(double share) {
  std::ostringstream text;
  text << std::setprecision(share < 0.1 ? 2 : 3) << share * 100 << '%';
  return text.str();
}

std::string count_of(int64_t count, const char* noun) { return c10::str(count, " ", noun, count == 1 ? "" : "s"); }

std::string describe_fault(const WrongOperator& wrong) {
  const std::string caller = wrong.called_as.empty() || wrong.called_as == wrong.operation ? "" : wrong.called_as;
  return c10::str(wrong.operation, " is wrong in ", short_name_of(wrong.type), ", in the ",
                  wrong.in_backward ? "backward" : "forward", " pass", caller.empty() ? "" : " of ", caller,
                  in_module(wrong.module), wrong.calls > 1 ? c10::str(", ", wrong.calls, " times") : "", ". Its ",
                  wrong.result,
                  wrong.error == INFINITY ? " has an inf or a NaN where fp64 has a number that fits"
                                          : c10::str(" is off by ", as_percentage(wrong.error),
                                                     ", where rounding explains ", as_percentage(wrong.allowed)),
                  wrong.arguments.empty() ? "" : ". It was given ", wrong.arguments, ".");
}

std::string describe_gaps(const std::vector<UncheckedOperator>& unchecked) {
  constexpr std::array kLeads = {
      "These draw random numbers, and were not checked:", "These do not run in fp64, and were not checked:",
      "These were given an inf or a NaN, and were not checked:",
      "A kernel outside LibTorch's operators fills what these make, and was not checked:"};
  std::array<std::vector<std::string>, kLeads.size()> names;
  for (const UncheckedOperator& each : unchecked) {
    names.at(static_cast<size_t>(each.reason))
        .push_back(each.operation + in_module(each.module) + (each.detail.empty() ? "" : " (" + each.detail + ")"));
  }
  std::string text;
  for (size_t reason = 0; reason < names.size(); ++reason)
    text += sentence_listing(kLeads.at(reason), names.at(reason));
  return text;
}

std::string text_of(const Audit& audit) {
  std::string text;
  for (const WrongOperator& wrong : audit.wrong) text += describe_fault(wrong) + "\n";
  int64_t calls = 0;
  for (const CheckedOperator& each : audit.checked) calls += each.calls;
  text += c10::str("The audit held ", count_of(calls, "call"), " of ", count_of(std::ssize(audit.checked), "operator"),
                   " to fp64", audit.passed() && calls > 0 ? ", and all are within their rounding." : ".");
  if (!audit.is_finite) text += " The loss or a gradient is not finite, and explain() says why.";
  return text + describe_gaps(audit.unchecked);
}

void add_to(std::vector<WrongOperator>& all, WrongOperator wrong) {
  const auto place = [](const WrongOperator& of) {
    return std::tie(of.operation, of.called_as, of.in_backward, of.module);
  };
  const auto same = std::ranges::find_if(all, [&](const WrongOperator& each) { return place(each) == place(wrong); });
  WrongOperator& entry = same != all.end() ? *same : all.emplace_back(wrong);
  wrong.calls = ++entry.calls;
  if (wrong.error / wrong.allowed > entry.error / entry.allowed) entry = wrong;
}

}  // namespace

void summarize(const std::vector<AuditedCall>& calls, const torch::nn::Module& model, const OperatorTrace& trace,
               Audit& audit) {
  std::map<size_t, std::string> modules;
  const auto module_behind = [&](const AuditedCall& call) -> std::string {
    if (!call.traced) return "";
    if (!modules.contains(*call.traced)) modules[*call.traced] = module_of(model, trace, *call.traced);
    return modules[*call.traced];
  };
  std::map<std::string, CheckedOperator> checked;
  std::map<std::tuple<Unchecked, std::string, std::string>, UncheckedOperator> unchecked;
  for (const AuditedCall& call : calls) {
    if (const std::optional<Unchecked> reason = call.check.unchecked) {
      // A NaN reaches nearly every module after it, so their names would say nothing.
      const std::string module = reason == Unchecked::kNotFinite ? "" : module_behind(call);
      const UncheckedOperator first{
          .operation = call.operation, .reason = *reason, .module = module, .detail = call.check.detail};
      ++unchecked.try_emplace({*reason, call.operation, module}, first).first->second.calls;
      continue;
    }
    WrongOperator worst = call.check.worst;
    CheckedOperator& entry = checked.try_emplace(call.operation, CheckedOperator{call.operation}).first->second;
    ++entry.calls;
    entry.worst = std::max(entry.worst, worst.error / worst.allowed);
    if (!call.check.is_wrong()) continue;
    worst.operation = call.operation;
    worst.called_as = call.traced ? trace.operators()[*call.traced].name : "";
    worst.in_backward = call.in_backward;
    worst.module = module_behind(call);
    add_to(audit.wrong, worst);
  }
  for (const auto& [name, entry] : checked) audit.checked.push_back(entry);
  for (const auto& [key, entry] : unchecked) audit.unchecked.push_back(entry);
  audit.text = text_of(audit);
}

}  // namespace ampguard::internal

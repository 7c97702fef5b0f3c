// How a run may differ from the one that was saved. With none of these set, any difference is refused.
#pragma once

#include <ostream>
#include <string>
#include <vector>

namespace ampguard {

struct LoadOptions {
  // Another autocast type, other options of the scaler, or weights of another type among fp32, fp16 and bf16.
  bool other_precision = false;
  // A window that was open keeps its micro-batches, and ends when it has at least the new number.
  bool other_accumulation = false;
  // The optimizer's options, the clipping and the schedule stay as this program has them. The schedule's count goes on.
  bool other_rates = false;
  // Groups that the saved run had added are added here too. Groups and weights that only this program has start afresh.
  bool other_groups = false;
  // Named parts that only the file or only the program has are passed over.
  bool other_parts = false;
};

struct LoadReport {
  std::vector<std::string> kept;     // the names of the parts that are as they were saved
  std::vector<std::string> changed;  // a sentence for each difference, which begins with its part's name

  friend std::ostream& operator<<(std::ostream& out, const LoadReport& report) {
    out << "kept:";
    for (const std::string& name : report.kept) out << ' ' << name;
    for (const std::string& change : report.changed) out << '\n' << change;
    return out;
  }
};

}  // namespace ampguard

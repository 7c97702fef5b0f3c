// LoadOptions says how a run may differ from the one that was saved. By default, a load refuses any difference.
#pragma once

#include <ostream>
#include <string>
#include <vector>

namespace ampguard {

struct LoadOptions {
  // The autocast type and the scaler's options may differ, and weights may have another type among fp32, fp16 and bf16.
  bool other_precision = false;
  // The number of micro-batches a step may differ. An open window keeps its own, and ends once it has the new number.
  bool other_accumulation = false;
  // The optimizer's options, the clipping and the schedule stay as this program has them. The schedule's count goes on.
  bool other_rates = false;
  // Groups that the saved run had added are added here too. Groups and weights that only this program has start afresh.
  bool other_groups = false;
  // Named parts that only the file or only the program has are passed over.
  bool other_parts = false;
};

struct LoadReport {
  std::vector<std::string> kept;     // The parts with these names are as they were saved.
  std::vector<std::string> changed;  // Each difference has a sentence here, which begins with its part's name.

  friend std::ostream& operator<<(std::ostream& out, const LoadReport& report) {
    out << "kept:";
    for (const std::string& name : report.kept) out << ' ' << name;
    for (const std::string& change : report.changed) out << '\n' << change;
    return out;
  }
};

}  // namespace ampguard

// This header has the faults that a scenario can plant, in whichever arm it runs.
#pragma once

#include <torch/nn/module.h>

#include <cmath>
#include <functional>
#include <optional>
#include <string>

#include "harness/run.h"

namespace ampguard::harness {

struct Fault {
  int64_t step = 0;                        // The fault strikes in this backward pass, counted from 0.
  std::string tensor = "w";                // This names the parameter.
  int64_t element = 0;                     // This is an index into the flattened gradient.
  std::optional<int> rank = std::nullopt;  // Without a rank, the fault strikes on all of them.
  double value = INFINITY;
};

// inject() overwrites one element of one gradient, when the fault's step comes.
void inject(const Run& run, torch::nn::Module& model, const Fault& fault);

// While `work` runs, a write past `bytes` into any file fails, as on a full disk.
void with_files_cut_off_at(int64_t bytes, const std::function<void()>& work);

// The result says whether `work` throws an Error. Any other exception goes on to end the arm.
template <class Error>
bool throws(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error&) {
    return true;
  }
  return false;
}

}  // namespace ampguard::harness

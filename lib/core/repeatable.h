// While a Repeatable lives, LibTorch, cuBLAS and cuDNN give results that repeat bit for bit, in the whole process.
//
//   const ampguard::Repeatable repeatable;  // at the top of main(), before the first work on a GPU
//
// On a GPU, a resumed run equals the unbroken one only under these settings. ampguard's own kernels always repeat.
#pragma once

namespace ampguard {

struct RepeatableOptions {
  // An operator that has no repeatable form, such as the backward pass of ctc_loss on CUDA, warns and does not throw.
  bool warn_only = false;
};

class Repeatable {
 public:
  // The constructor throws if CUBLAS_WORKSPACE_CONFIG has a value under which cuBLAS does not repeat. If the variable
  // is unset, the constructor sets it for good, because cuBLAS reads it only once, when it starts.
  explicit Repeatable(const RepeatableOptions& options = {});
  ~Repeatable();
  Repeatable(const Repeatable&) = delete;
  Repeatable& operator=(const Repeatable&) = delete;

 private:
  bool had_algorithms_;
  bool had_warn_only_;
  bool had_cudnn_;
  bool had_benchmark_;
};

}  // namespace ampguard

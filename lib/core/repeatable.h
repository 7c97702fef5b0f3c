// Asks LibTorch, cuBLAS and cuDNN for results that repeat bit for bit, for its scope and in the whole process.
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
  // Throws if CUBLAS_WORKSPACE_CONFIG is set to a value under which cuBLAS does not repeat. If it is unset, it is set,
  // and stays so: cuBLAS reads it once, when it starts.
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

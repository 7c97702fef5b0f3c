// Sums gradients over the ranks, in fp32 or wider. Every rank sends every bucket, in the same order, whichever of its
// parameters have a gradient; which of them any rank had is settled afterwards.
//
//   reducer.begin(parameters, earlier);
//   reducer.send_during_backward(count);  // optional
//   loss.backward();
//   reducer.send_the_rest(count);
//   Tensors sums = reducer.collect();
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "ampguard/distributed/internal/buckets.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard::internal {

class GradientReducer {
 public:
  // With `scatter` a rank gets only its shard of each sum.
  GradientReducer(Ranks& ranks, bool scatter, int64_t bucket_bytes);

  // Undefined `parameters` are passed over. `earlier` are sums from earlier passes, which are read and not changed.
  void begin(const Tensors& parameters, const Tensors& earlier);
  bool has_begun() const { return begun_; }

  // Between forward and backward. Each bucket then leaves as soon as it and those before it are complete.
  void send_during_backward(double count);
  // This rank adds `count` times its gradients. With 0 it adds only `earlier`.
  void send_the_rest(double count);

  // One for each parameter, undefined if no rank had a gradient. Whole sums are valid until the next begin().
  // On a GPU they are ready for the current stream, and the host has not waited.
  Tensors collect();
  // After send_the_rest(), in place of collect().
  void abandon();

 private:
  // A gradient as it was when it went into its bucket.
  struct Sent {
    at::Tensor gradient;
    int64_t version = 0;
    bool anything = false;
  };

  void fill(const at::Tensor& buffer, const Bucket& bucket);
  void finish_sending();
  void send_next();
  void send_complete_buckets();

  Ranks& ranks_;
  bool scatter_;
  int64_t bucket_bytes_;

  bool begun_ = false;
  Tensors parameters_;
  Tensors earlier_;
  double count_ = 0;
  std::vector<Bucket> buckets_;
  Tensors results_;  // one a bucket
  std::vector<Sent> sent_;
  std::vector<Pending> under_way_;

  std::mutex mutex_;
  std::vector<int64_t> awaited_;  // for each bucket, how many gradients are still to come
  std::vector<std::shared_ptr<void>> hooks_;
};

}  // namespace ampguard::internal

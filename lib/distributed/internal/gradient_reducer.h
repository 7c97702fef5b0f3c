// GradientReducer sums gradients over the ranks, in fp32 or wider. Every rank sends every bucket, in the same order,
// whichever of its parameters have a gradient. The ranks settle afterwards which gradients any of them had.
//
//   reducer.begin(parameters, earlier);
//   reducer.send_during_backward(count);  // This call is optional.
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

  // If this is called before backward, each bucket is sent as soon as it and those before it are complete.
  void send_during_backward(double count);
  // This rank adds `count` times its gradients. With 0 it adds only `earlier`.
  void send_the_rest(double count);

  // collect() returns a sum for each parameter, which is undefined if no rank had a gradient. Unsharded sums are valid
  // until the next begin(). On a GPU the sums are ready for the current stream, and the host has not waited.
  Tensors collect();
  // abandon() may take the place of collect(), and drops the sums.
  void abandon();

 private:
  // Sent records a gradient as it was when it went into its bucket.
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
  Tensors results_;  // Each bucket has one result.
  std::vector<Sent> sent_;
  std::vector<Pending> in_flight_;

  std::mutex mutex_;
  std::vector<int64_t> awaited_;  // Each bucket still waits for this many gradients.
  std::vector<std::shared_ptr<void>> hooks_;
};

}  // namespace ampguard::internal

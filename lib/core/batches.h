// Batches is a source of batches that can be iterated once an epoch.
//
//   ampguard::Batches listed = std::vector<ampguard::Batch>{{x0, y0}, {x1, y1}};
//   ampguard::Batches loaded = ampguard::Batches::from(*loader);  // a LibTorch data loader, or any range
#pragma once

#include <ATen/ops/stack.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "ampguard/core/libtorch_private_loader.h"
#include "ampguard/core/stateful.h"
#include "ampguard/core/types.h"

namespace ampguard {

// A batch holds whatever the loss function needs, such as inputs, targets, lengths and sample ids.
using Batch = Tensors;

namespace internal {
template <class Range>
concept DataLoader = requires(Range& loader) { loader.options().workers; };
// take_loader() throws while an earlier result for `loader` lives, because a second pass would reset its position.
std::shared_ptr<void> take_loader(const void* loader);
// rows_of() returns the size of the first axis of the batch's first tensor that has one, or else 0.
int64_t rows_of(const Batch& batch);
}  // namespace internal

class Batches {
 public:
  using Visitor = std::function<void(const Batch&)>;

  // `source` calls its argument with each batch of one epoch. `size`, their number, is only for the progress bar.
  explicit Batches(std::function<void(const Visitor&)> source, std::optional<int64_t> size = std::nullopt)
      : size_(size), source_(std::move(source)) {}

  // NOLINTNEXTLINE(google-explicit-constructor): a list of batches is the plainest source
  Batches(std::vector<Batch> batches)
      : size_(std::ssize(batches)), source_([batches = std::move(batches)](const Visitor& visit) {
          for (const Batch& batch : batches) visit(batch);
        }) {}

  template <internal::DataLoader Loader>
  // NOLINTNEXTLINE(google-explicit-constructor): so that fit() takes a loader
  Batches(Loader& loader) : Batches(from(loader)) {}

  // A seekable source is told the epoch and the batch to begin with, so that a resume reads nothing twice.
  using SeekableSource = std::function<void(int64_t epoch, int64_t first, const Visitor&)>;
  // Each for_each() goes through the next epoch. `order` stands for whatever decides which rows are in which batch, so
  // that a resume can notice a change. An order of 0 means that it is unknown.
  static Batches seekable(const SeekableSource& source, int64_t size, int64_t order = 0) {
    Batches batches(
        [source, epoch = std::make_shared<int64_t>()](const Visitor& visit) { source((*epoch)++, 0, visit); }, size);
    batches.seek_ = source;
    batches.order_ = order;
    return batches;
  }

  // A stateful source, such as a stream of tokens, keeps its own `place`, which a Trainer saves and loads. `source`
  // goes on from there to the end of the epoch. When it hands a batch over, the place must already be past that batch.
  static Batches stateful(Stateful& place, std::function<void(const Visitor&)> source,
                          std::optional<int64_t> size = std::nullopt) {
    Batches batches(std::move(source), size);
    batches.place_ = &place;
    return batches;
  }

  // `range` must outlive the result. `convert` turns one of its elements into a Batch.
  template <class Range, class Convert>
  static Batches from(Range& range, Convert convert) {
    if constexpr (!requires { std::begin(range); } && requires { range->begin(); }) {
      return from(*range, convert);
    } else {
      Batches batches([&range, convert](const Visitor& visit) {
        std::shared_ptr<void> in_use;
        if constexpr (internal::DataLoader<Range>) {
          in_use = internal::take_loader(&range);
          if (range.options().workers > 0) internal::forget_prefetched_batches(range);
        }
        for (auto&& element : range) visit(convert(element));
      });
      // A data set with a state of its own chooses the rows itself, so there the values have to be compared.
      if constexpr (internal::DataLoader<Range>) {
        batches.has_unrepeatable_values_ = range.options().workers > 0 && range.options().enforce_ordering &&
                                           !std::is_arithmetic_v<typename Range::BatchRequestType>;
      }
      return batches;
    }
  }

  // This form takes elements that are batches or tensors, or have `data` and `target` as torch::data::Example does. A
  // list of such examples, as a loader gives without Stack<>, is stacked.
  template <class Range>
  static Batches from(Range& range) {
    return from(range, [](const auto& element) { return batch_of(element); });
  }

  // The result is marked as a source whose order repeats but whose values do not, as when its own threads augment the
  // rows. A resume then compares only the number of rows. A LibTorch loader with workers is marked automatically.
  Batches with_unrepeatable_values() const {
    Batches marked = *this;
    marked.has_unrepeatable_values_ = true;
    return marked;
  }

  void for_each(const Visitor& visit) const { source_(visit); }
  // A seekable source gives that epoch. Any other gives its next batches, and a stateful one's place is then restored.
  void for_each_in_epoch(int64_t epoch, const Visitor& visit) const;
  // The place is null unless the source is stateful.
  Stateful* place() const { return place_; }
  bool has_unrepeatable_values() const { return has_unrepeatable_values_; }
  // A source has its own order if that is known not to depend on the default generators, as with a Sampler.
  bool has_own_order() const { return has_own_order_; }
  // The function is empty unless the source is seekable.
  const SeekableSource& seek() const { return seek_; }
  std::optional<int64_t> size() const { return size_; }
  int64_t order() const { return order_; }

 private:
  friend class Sampler;

  template <class Element>
  static Batch batch_of(const Element& element) {
    if constexpr (requires { Batch{element.data, element.target}; }) {
      return Batch{element.data, element.target};
    } else if constexpr (requires { Batch{element}; }) {
      return Batch{element};
    } else if constexpr (requires { element.begin(); }) {
      std::vector<Tensors> columns;
      for (const auto& example : element) {
        const Batch row = batch_of(example);
        columns.resize(row.size());
        for (size_t index = 0; index < row.size(); ++index) columns[index].push_back(row[index]);
      }
      Batch stacked;
      for (const Tensors& column : columns) stacked.push_back(at::stack(column));
      return stacked;
    } else {
      static_assert(sizeof(Element) == 0,
                    "ampguard: give Batches::from() a function that turns these elements into a Batch");
      return {};
    }
  }

  std::optional<int64_t> size_;
  std::function<void(const Visitor&)> source_;
  SeekableSource seek_;
  int64_t order_ = 0;
  Stateful* place_ = nullptr;
  bool has_unrepeatable_values_ = false;
  bool has_own_order_ = false;
};

}  // namespace ampguard

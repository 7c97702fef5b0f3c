#include "ampguard/diagnose/internal/recording_file.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty_strided.h>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/io/checkpoint_file.h"
#include "ampguard/io/internal/safetensors_file.h"
#include "ampguard/io/internal/sparse.h"

namespace ampguard {
namespace {

// These names are in the order of FailureKind, and are part of the saved format.
constexpr std::array kFailureNames = {"non_finite_loss", "non_finite_gradient", "non_finite_statistics",
                                      "spike",           "exception",           "stall"};

}  // namespace

std::string to_string(FailureKind kind) { return kFailureNames.at(static_cast<size_t>(kind)); }

namespace internal {
namespace {

constexpr int64_t kRecordingVersion = 1;
constexpr std::array kPrecisions = {at::kFloat, at::kHalf, at::kBFloat16};

// The flags of a batch's tensor are these bits.
constexpr int64_t kIsDefined = 1;
constexpr int64_t kIsOnDevice = 2;
constexpr int64_t kRequiresGrad = 4;

void add_count(const StateWriter& out, const char* key, int64_t count) { out.add(Counts{{key, &count}}); }

int64_t count_in(const StateReader& in, const char* key) {
  int64_t count = 0;
  in.read({{key, &count}});
  return count;
}

void add_set(const StateWriter& out, const char* key, const std::set<std::string>& names) {
  out.add_names(key, {names.begin(), names.end()});
}

std::set<std::string> set_in(const StateReader& in, const char* key) {
  const std::vector<std::string> names = in.names(key);
  return {names.begin(), names.end()};
}

bool has_same_values(const at::Tensor& a, const at::Tensor& b) {
  return a.is_same(b) || (a.layout() == at::kStrided && b.layout() == at::kStrided &&
                          a.scalar_type() == b.scalar_type() && a.cpu().equal(b.cpu()));
}

void write_tensors(const RecordedBatch& batch, const StateWriter& out) {
  std::vector<int64_t> flags;
  for (const at::Tensor& tensor : batch.tensors) {
    const size_t index = flags.size();
    flags.push_back(!tensor.defined() ? 0
                                      : kIsDefined | (batch.is_on_device.at(index) ? kIsOnDevice : 0) |
                                            (tensor.requires_grad() ? kRequiresGrad : 0));
    // The order in memory, such as channels last, decides which kernel runs.
    if (tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_contiguous())
      out.add(key_of("strides/", index), at::tensor(tensor.clone().strides(), at::kLong));
  }
  out.add("flags", at::tensor(flags, at::kLong));
  out.in("tensor").add(batch.tensors);
}

void read_tensors(const StateReader& in, RecordedBatch& batch) {
  for (const at::Tensor& each : in.tensor("flags").unbind()) {
    const auto flags = each.item<int64_t>();
    const std::string strides_key = key_of("strides/", batch.tensors.size());
    at::Tensor tensor = (flags & kIsDefined) != 0 ? in.tensor(key_of("tensor/", batch.tensors.size())) : at::Tensor();
    if (in.has(strides_key)) {
      const at::Tensor strides = in.tensor(strides_key, {tensor.dim()}, at::kLong);
      tensor = at::empty_strided(tensor.sizes(), {strides.const_data_ptr<int64_t>(), tensor.sizes().size()},
                                 tensor.options())
                   .copy_(tensor);
    }
    if ((flags & kRequiresGrad) != 0) tensor.requires_grad_();
    batch.tensors.push_back(tensor);
    batch.is_on_device.push_back((flags & kIsOnDevice) != 0);
  }
}

void write_random_state(const RecordedBatch& batch, const StateWriter& out) {
  out.in("generators").add(batch.generators);
  add_count(out, "random_operators", std::ssize(batch.drawn_from));
  for (size_t index = 0; index < batch.drawn_from.size(); ++index) {
    if (index == 0 || !batch.drawn_from[index].is_same(batch.drawn_from[index - 1]))
      out.add(key_of("drawn_from/", index), batch.drawn_from[index]);
  }
  std::vector<std::string> owners;
  for (const Draw& draw : batch.draws) {
    out.add(key_of("draw/", owners.size()), draw.values);
    owners.push_back(draw.owner);
  }
  out.add_names("draw_owners", owners);
}

void read_random_state(const StateReader& in, RecordedBatch& batch) {
  batch.generators = in.in("generators").numbered();
  for (int64_t index = 0; index < count_in(in, "random_operators"); ++index) {
    const std::string key = key_of("drawn_from/", index);
    batch.drawn_from.push_back(index == 0 || in.has(key) ? in.tensor(key) : batch.drawn_from.back());
  }
  for (const std::string& owner : in.names("draw_owners"))
    batch.draws.push_back({.owner = owner, .values = in.tensor(key_of("draw/", batch.draws.size()))});
}

void write_statistics(const RecordedBatch& batch, const StateWriter& out) {
  for (size_t index = 0; const SharedStatistics& each : batch.statistics) {
    const StateWriter one = out.in(key_of("statistics/", index++));
    one.add("rows", each.rows);
    one.add("exchange", at::tensor({each.subject, each.round, int64_t{each.in_backward}}, at::kLong));
  }
}

void read_statistics(const StateReader& in, RecordedBatch& batch) {
  while (in.has(key_of("statistics/", batch.statistics.size()) + "/rows")) {
    const StateReader one = in.in(key_of("statistics/", batch.statistics.size()));
    const at::Tensor exchange = one.tensor("exchange", {3}, at::kLong);
    batch.statistics.push_back({.subject = exchange[0].item<int64_t>(),
                                .round = exchange[1].item<int64_t>(),
                                .in_backward = exchange[2].item<int64_t>() != 0,
                                .rows = one.tensor("rows")});
  }
}

void write_window(const RecordedWindow& window, const NamedTensors& base_buffers, const StateWriter& out) {
  add_count(out, "is_shrunk", window.weight_before_shrinking ? 1 : 0);
  if (window.weight_before_shrinking) out.add("weight_before_shrinking", *window.weight_before_shrinking);
  write_batches(window.batches, base_buffers, out);
  write_batches(window.spare, base_buffers, out.in("spare"));
}

RecordedWindow read_window(RecordedWindow window, const NamedTensors& base_buffers, const StateReader& in) {
  window.weight_before_shrinking.reset();
  if (count_in(in, "is_shrunk") != 0) window.weight_before_shrinking = in.number("weight_before_shrinking");
  window.batches = read_batches(base_buffers, in);
  window.spare = read_batches(base_buffers, in.in("spare"));
  return window;
}

// These facts hold for the whole window and for the shrunken one.
void write_facts(const RecordedWindow& window, const StateWriter& out) {
  out.add_text("failure", to_string(window.failure.value_or(FailureKind::kStall)));
  out.add_text("precision", c10::toString(window.precision));
  out.add_text("device", window.was_on_gpu ? "cuda" : "cpu");
  out.add("scale", window.scale);
  out.add("recorded_scale", window.recorded_scale);
  out.add("loss_limit", window.loss_limit);
  out.add("norm_limit", window.norm_limit);
  add_count(out, "overflow_fails", window.overflow_fails ? 1 : 0);
  add_count(out, "is_whole", window.is_whole ? 1 : 0);
  add_set(out, "not_in_optimizer", window.trained.not_in_optimizer);
  add_set(out, "at_zero_rate", window.trained.at_zero_rate);
  add_set(out, "data_buffers", window.data_buffers);
  out.in("outside").add(window.trained.outside);
}

RecordedWindow read_facts(const StateReader& in) {
  const auto* failure = std::ranges::find(kFailureNames, in.text("failure"));
  TORCH_CHECK(failure != kFailureNames.end(), "it has the unknown failure '", in.text("failure"), "'");
  const auto* precision =
      std::ranges::find(kPrecisions, in.text("precision"), [](at::ScalarType type) { return c10::toString(type); });
  TORCH_CHECK(precision != kPrecisions.end(), "it has the unknown precision '", in.text("precision"), "'");
  check_positive("its scale", in.number("scale"));
  return {.failure = static_cast<FailureKind>(failure - kFailureNames.begin()),
          .precision = *precision,
          .scale = in.number("scale"),
          .recorded_scale = in.number("recorded_scale"),
          .was_on_gpu = in.text("device") == "cuda",
          .overflow_fails = count_in(in, "overflow_fails") != 0,
          .loss_limit = in.number("loss_limit"),
          .norm_limit = in.number("norm_limit"),
          .trained = {.not_in_optimizer = set_in(in, "not_in_optimizer"),
                      .at_zero_rate = set_in(in, "at_zero_rate"),
                      .outside = in.in("outside").numbered()},
          .data_buffers = set_in(in, "data_buffers"),
          .is_whole = count_in(in, "is_whole") != 0};
}

}  // namespace

void write_batches(const std::vector<RecordedBatch>& batches, const NamedTensors& base_buffers,
                   const StateWriter& out) {
  add_count(out, "batches", std::ssize(batches));
  for (size_t index = 0; const RecordedBatch& batch : batches) {
    const StateWriter one = out.in(std::to_string(index++));
    write_tensors(batch, one);
    write_random_state(batch, one);
    write_statistics(batch, one);
    add_count(one, "sets_buffers", batch.buffers ? 1 : 0);
    for (const auto& item : batch.buffers.value_or(NamedTensors())) {
      const at::Tensor* base = base_buffers.find(item.key());
      if (base == nullptr || !has_same_values(*base, *item)) one.in("buffers").add(item.key(), *item);
    }
    add_count(one, "rank", batch.rank);
    add_count(one, "was_used", batch.was_used ? 1 : 0);
    if (batch.loss) one.add("loss", *batch.loss);
    one.add("weight", batch.weight);
    one.add("share", batch.share);
  }
}

std::vector<RecordedBatch> read_batches(const NamedTensors& base_buffers, const StateReader& in) {
  std::vector<RecordedBatch> batches;
  for (int64_t index = 0; index < count_in(in, "batches"); ++index) {
    const StateReader one = in.in(std::to_string(index));
    RecordedBatch& batch = batches.emplace_back();
    read_tensors(one, batch);
    read_random_state(one, batch);
    read_statistics(one, batch);
    if (count_in(one, "sets_buffers") != 0) {
      NamedTensors& buffers = batch.buffers.emplace(one.in("buffers").tensors());
      for (const auto& item : base_buffers) {
        if (!buffers.contains(item.key())) buffers.insert(item.key(), *item);
      }
    }
    batch.rank = count_in(one, "rank");
    batch.was_used = count_in(one, "was_used") != 0;
    if (one.has("loss")) batch.loss = one.number("loss");
    batch.weight = one.number("weight");
    batch.share = one.number("share");
  }
  return batches;
}

int64_t bytes_of(const Tensors& tensors) {
  int64_t bytes = 0;
  for (const at::Tensor& tensor : distinct(tensors)) {
    if (!tensor.defined()) continue;
    const int64_t stored = tensor.is_sparse() ? unmerged_values(tensor).numel() : tensor.numel();
    bytes += stored * tensor.element_size();
  }
  return bytes;
}

int64_t bytes_of(const std::vector<RecordedBatch>& batches) {
  int64_t bytes = 0;
  for (const RecordedBatch& batch : batches) {
    for (const Tensors& tensors : {batch.generators, batch.drawn_from, batch.buffers.value_or(NamedTensors()).values()})
      bytes += bytes_of(tensors);
    for (const at::Tensor& tensor : batch.tensors) bytes += bytes_of(Tensors{tensor});
    for (const Draw& draw : batch.draws) bytes += bytes_of(Tensors{draw.values});
    for (const SharedStatistics& each : batch.statistics) bytes += bytes_of(Tensors{each.rows});
  }
  return bytes;
}

RecordingFile RecordingFile::of(const torch::nn::Module& model, RecordedWindow window) {
  RecordingFile file{.threads = at::get_num_threads(),
                     .parameters = model.named_parameters(),
                     .buffers = model.named_buffers(),
                     .window = std::move(window)};
  if (!file.window.batches.empty()) file.buffers = file.window.batches.front().buffers.value_or(file.buffers);
  for (const auto& item : file.parameters) {
    if (!item->requires_grad()) file.frozen.insert(item.key());
  }
  if (!model.is_training()) file.in_eval_mode.insert("");
  for (const auto& item : model.named_modules("", /*include_self=*/false)) {
    if (!(*item)->is_training()) file.in_eval_mode.insert(item.key());
  }
  return file;
}

NamedTensors RecordingFile::as_tensors() const {
  NamedTensors all;
  const StateWriter out(all);
  add_count(out, "recording", kRecordingVersion);
  out.add_text("message", message);
  if (!explanation.empty()) out.add_text("explanation", explanation);
  add_count(out, "step", step);
  add_count(out, "threads", threads);
  out.in("settings").add(settings);
  out.in("model").add(parameters);
  out.in("model").add(buffers);
  out.add_names("buffer_names", buffers.keys());
  add_set(out, "frozen", frozen);
  add_set(out, "in_eval_mode", in_eval_mode);
  write_facts(window, out);
  write_window(window, buffers, out.in("window"));
  if (shrunk) write_window(*shrunk, buffers, out.in("shrunk"));
  return with_sparse_packed(all);
}

int64_t RecordingFile::bytes() const {
  const SafetensorsWriter writer(as_tensors());
  constexpr int64_t kMetadataBytes = 80;
  return kMetadataBytes + std::ssize(writer.start()) + writer.header.tensors.back().end;
}

void RecordingFile::write(const std::filesystem::path& to) const {
  naming_the_file("write", to, [&] { write_checkpoint(to, as_tensors()); });
}

RecordingFile RecordingFile::read(const std::filesystem::path& from) {
  RecordingFile file{.path = from};
  naming_the_file("read", from, [&] {
    const NamedTensors all = with_sparse_unpacked(open_checkpoint(from).tensors);
    const StateReader in(all, "it");
    TORCH_CHECK(in.has("recording"), "it is a checkpoint, and not the recording of a failure");
    TORCH_CHECK(count_in(in, "recording") == kRecordingVersion, "it is a recording of format version ",
                count_in(in, "recording"), ", and this release reads version ", kRecordingVersion);
    file.message = in.text("message");
    if (in.has("explanation")) file.explanation = in.text("explanation");
    file.step = count_in(in, "step");
    file.threads = std::max<int64_t>(count_in(in, "threads"), 1);
    file.settings = in.in("settings").tensors();
    const std::set<std::string> buffer_names = set_in(in, "buffer_names");
    for (const auto& item : in.in("model").tensors())
      (buffer_names.contains(item.key()) ? file.buffers : file.parameters).insert(item.key(), *item);
    file.frozen = set_in(in, "frozen");
    file.in_eval_mode = set_in(in, "in_eval_mode");
    file.window = read_window(read_facts(in), file.buffers, in.in("window"));
    if (in.has("shrunk/batches")) file.shrunk = read_window(file.window, file.buffers, in.in("shrunk"));
  });
  return file;
}

}  // namespace internal
}  // namespace ampguard

#include "harness/case.h"
#include "harness/upstream/stock_autocast.h"
#include "harness/ways.h"

namespace ampguard::harness {
namespace {

namespace nn = torch::nn;
namespace rnn = torch::nn::utils::rnn;

// The report's sizes, unless changed.
struct Shape {
  std::string cell = "lstm";
  int64_t layers = 1;
  bool packed = true;
  // As the report does. Without it, the replicas have to keep their weights in cuDNN's layout unaided.
  bool flattens_in_forward = false;
  int64_t channels = 128;
  int64_t features = 1280;
  int64_t hidden = 128;
  int64_t projected = 128;
  int64_t classes = 10;
};

struct Recognizer : nn::Module {
  explicit Recognizer(const Shape& shape)
      : conv1(register_module("conv1", nn::Conv2d(nn::Conv2dOptions(1, shape.channels, 3).padding(1)))),
        conv2(register_module("conv2", nn::Conv2d(nn::Conv2dOptions(shape.channels, shape.channels, 3).padding(1)))),
        projection(register_module("projection", nn::Linear(2 * shape.hidden, shape.projected))),
        head(register_module("head", nn::Linear(shape.projected, shape.classes))) {
    if (shape.cell == "lstm") add_cell<nn::LSTM, nn::LSTMOptions>(shape);
    if (shape.cell == "gru") add_cell<nn::GRU, nn::GRUOptions>(shape);
    if (shape.cell == "rnn") add_cell<nn::RNN, nn::RNNOptions>(shape);
  }

  template <class Cell, class Options>
  void add_cell(const Shape& shape) {
    const auto options =
        Options(shape.features, shape.hidden).num_layers(shape.layers).batch_first(true).bidirectional(true);
    Cell cell(register_module(shape.cell, Cell(options)));
    recur = [cell, shape](const at::Tensor& frames, const at::Tensor& lengths) mutable {
      if (shape.flattens_in_forward) cell->flatten_parameters();
      if (!shape.packed) return std::get<0>(cell->forward(frames));
      const auto states =
          std::get<0>(cell->forward_with_packed_input(rnn::pack_padded_sequence(frames, lengths, true)));
      return std::get<0>(rnn::pad_packed_sequence(states, true, 0.0, frames.size(1)));
    };
  }

  at::Tensor forward(const at::Tensor& input, const at::Tensor& lengths) {
    const at::Tensor maps = torch::max_pool2d(conv2(conv1(input.unsqueeze(1)).relu()).relu(), 2, 2, 0, 1, true);
    const at::Tensor scores = head(projection(recur(maps.transpose(1, 2).flatten(2), lengths)).tanh());
    return scores.log_softmax(-1, input.scalar_type());
  }

  nn::Conv2d conv1;
  nn::Conv2d conv2;
  nn::Linear projection;
  nn::Linear head;
  std::function<at::Tensor(const at::Tensor&, const at::Tensor&)> recur;
};

struct Scenario {
  Shape shape = {};
  at::ScalarType precision = at::kFloat;
  std::vector<int64_t> lengths = {10, 10, 10, 10};
  std::vector<std::vector<int64_t>> targets = {{1, 1, 1}, {1, 2, 1, 2}, {1, 1, 1, 1, 1}, {3, 1, 4, 1, 5, 9}};
  std::vector<int64_t> replica_counts = {2};
  Json recorded = nullptr;  // PyTorch's fp64 weights and input, in place of random ones
  std::vector<WayIn> other_ways = {};

  at::ScalarType type() const { return recorded.is_null() ? at::kFloat : at::kDouble; }
  double scale() const { return precision == at::kHalf ? 1024 : 1; }

  // The same model and input on each call.
  std::pair<std::shared_ptr<Recognizer>, at::Tensor> build(at::Device device, at::ScalarType as) const {
    torch::manual_seed(35806);
    auto model = std::make_shared<Recognizer>(shape);
    const at::Tensor input = recorded.is_null() ? torch::randn({4, 20, 20}) : to_tensor(recorded["input"], as);
    model->to(device, as);
    if (!recorded.is_null()) load_into(*model, to_tensors(recorded["params"], as));
    return {model, input.to(device, as)};
  }

  at::Tensor loss(const at::Tensor& log_probs) const {
    std::vector<int64_t> joined;
    std::vector<int64_t> target_lengths;
    for (const std::vector<int64_t>& target : targets) {
      joined.insert(joined.end(), target.begin(), target.end());
      target_lengths.push_back(std::ssize(target));
    }
    return torch::ctc_loss(log_probs.transpose(0, 1), torch::tensor(joined).to(log_probs.device()), lengths,
                           target_lengths, /*blank=*/0, at::Reduction::Mean, /*zero_infinity=*/true);
  }
};

struct Registry : nn::Module {
  static NamedTensors& of(nn::Module& module) { return module.*&Registry::parameters_; }
};

// Upstream's replica: a copy of the model whose parameters are then rebound to differentiable copies.
std::shared_ptr<Recognizer> replicate_by_rebinding(const Scenario& scenario, Recognizer& model, at::Device device) {
  auto replica = scenario.build(device, model.head->weight.scalar_type()).first;
  for (const auto& child : model.named_children()) {
    nn::Module& copy = *replica->named_children()[child.key()];
    NamedTensors& registered = Registry::of(copy);
    for (const auto& item : child.value()->named_parameters()) registered[item.key()] = item->to(device).clone();
    const auto rebind_members = [&](auto* layer) {
      if (layer != nullptr) std::tie(layer->weight, layer->bias) = std::tie(registered["weight"], registered["bias"]);
    };
    rebind_members(copy.as<nn::Conv2d>());
    rebind_members(copy.as<nn::Linear>());
  }
  return replica;
}

// On plain LibTorch, with a part of the rows for each device. One device means no replica, upstream as here.
// Without `replicate`, the model itself takes the parts in turn.
NamedTensors stock_gradients(const Scenario& scenario, const std::vector<at::Device>& devices, at::ScalarType type,
                             bool replicate = true) {
  const auto [model, input] = scenario.build(devices.front(), type);
  const Tensors inputs = input.tensor_split(std::ssize(devices));
  const Tensors lengths = torch::tensor(scenario.lengths).tensor_split(std::ssize(devices));
  Tensors outputs;
  for (size_t part = 0; part < devices.size(); ++part) {
    const auto replica =
        replicate && devices.size() > 1 ? replicate_by_rebinding(scenario, *model, devices[part]) : model;
    const upstream::StockAutocast autocast(devices[part], scenario.precision);
    outputs.push_back(replica->forward(inputs[part].to(devices[part]), lengths[part]).to(devices.front()));
  }
  (scenario.loss(torch::cat(outputs)) * scenario.scale()).backward();
  NamedTensors gradients = gradients_of(*model);
  for (auto& item : gradients) item.value() /= scenario.scale();
  return gradients;
}

std::string with_replicas(int64_t count) { return c10::str("gradient applied with ", count, " replicas"); }

DataParallel parallel_over(const Run& run, const Scenario& scenario, Recognizer& model, int64_t replicas) {
  const auto factory = [&] {
    auto copy = std::make_shared<Recognizer>(scenario.shape);
    return Replica{copy, [copy](const Tensors& in) { return Tensors{copy->forward(in[0], in[1])}; }};
  };
  return {model, factory, run.devices(replicas), {.inputs = {{}, {.stays = true}}}};
}

// One step of SGD at rate 1, which moves each weight by its gradient.
NamedTensors our_step(Run& run, WayIn way, const Scenario& scenario, int64_t replicas) {
  const auto [model, input] = scenario.build(run.device(), scenario.type());
  DataParallel parallel = parallel_over(run, scenario, *model, replicas);
  way.stock = way.stock || scenario.type() == at::kDouble;
  const auto optimizer = way.sgd(*model, {.lr = 1});
  NamedTensors moved = state_of(*model);
  Loop(run, way, *model, *optimizer, [&](const Batch& batch) { return scenario.loss(parallel.forward(batch)[0]); },
       {.precision = scenario.precision, .scaler = {{.init_scale = scenario.scale()}}})
      .train_batch({input, torch::tensor(scenario.lengths)});
  for (const auto& item : model->named_parameters()) moved[item.key()] -= item->detach();
  return moved;
}

// The report takes no step. It reads the gradients after one backward pass.
void one_backward_pass(Run& run, const Scenario& scenario) {
  for (const int64_t count : scenario.replica_counts) {
    const auto [model, input] = scenario.build(run.device(), scenario.type());
    DataParallel parallel = parallel_over(run, scenario, *model, count);
    scenario.loss(parallel.forward({input, torch::tensor(scenario.lengths)})[0]).backward();
    run.observe(with_replicas(count), gradients_of(*model));
  }
}

Check& add_gradient_check(Case& failure, const std::string& name, const Scenario& scenario,
                          const Json& recorded_gradients = nullptr) {
  const std::string cell = ": " + scenario.shape.cell + ".";
  Check& check = failure.add(name, Recipe::kModelled);
  check.expect = [=](Expect& expect) {
    const at::Device device = expect.run().device();
    NamedTensors right;
    Tolerance tolerance;
    if (!recorded_gradients.is_null()) {
      right = to_tensors(recorded_gradients, at::kDouble);
      tolerance = {.absolute = 1e-10};
    } else if (scenario.precision == at::kHalf) {
      tolerance = {.norm = 1e-2};
    } else {
      right = stock_gradients(scenario, {at::kCPU}, at::kDouble);
      // cuDNN may pick a Winograd convolution, whose rounding can flip a near tie in the max-pool. One flip
      // moves conv2's gradient by up to 3e-3.
      tolerance = {.norm = device.is_cuda() ? 1e-2 : 1e-3};
    }
    for (const int64_t count : scenario.replica_counts) {
      // On the same split: cuDNN picks its algorithm by the batch's size, and in fp16 ties in the max-pool
      // abound.
      if (scenario.precision == at::kHalf) {
        right = stock_gradients(scenario, std::vector(count, device), at::kFloat, /*replicate=*/false);
      }
      expect.equal(with_replicas(count), right, tolerance);
    }
  };
  check.reported = [=](Run& run) {
    for (const int64_t count : scenario.replica_counts) {
      run.observe(with_replicas(count), stock_gradients(scenario, run.devices(count), scenario.type()));
    }
    NamedTensors moving;
    for (const auto& item : run.observations().at(with_replicas(2)).values) moving.insert(item.key(), item->any());
    run.observe("has a gradient", moving);
  };
  check.symptom = {.violates = {cell}, .shows = [=](Expect& shown) {
                     NamedTensors all_but_the_cell;
                     for (const std::string& key : shown.seen("has a gradient").keys()) {
                       all_but_the_cell.insert(key, at::scalar_tensor(!key.starts_with(scenario.shape.cell)));
                     }
                     shown.equal("has a gradient", all_but_the_cell);
                   }};
  fix_by(check, scenario.other_ways, [=](Run& run, const WayIn& way) {
    for (const int64_t count : scenario.replica_counts) {
      run.observe(with_replicas(count), our_step(run, way, scenario, count));
    }
  });
  if (scenario.precision == at::kHalf) check.no_witness = "PyTorch had no autocast until after the bug was mended";
  // fp64 weights go to LibTorch's own SGD, so the commit kernel has nothing to do.
  check.takes_steps = scenario.type() != at::kDouble;
  check.runs_an_rnn = true;
  return check;
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/35806",
      .symptom =
          "Split over several devices, a speech model's LSTM gets zero gradients while every other layer trains.",
      .cause =
          "A replica is made by rebinding its parameters, but an RNN computes with a cached list of flat weights, "
          "which still holds copies that are cut off from the model."};
  const std::vector<int64_t> one_to_four = {1, 2, 3, 4};
  // The report halves its lengths twice. In 5 frames only the first target fits, so only one replica contributes.
  const Scenario as_reported{.shape = {.flattens_in_forward = true},
                             .lengths = {5, 5, 5, 5},
                             .targets = {{1, 1, 1}, {1, 1, 1, 1}, {1, 1, 1, 1, 1}, {1, 1, 1, 1, 1, 1}},
                             .replica_counts = one_to_four};
  add_gradient_check(failure, "a_as_reported", as_reported)
      .also.push_back(
          {.name = "the report's own calls", .arm = [=](Run& run) { one_backward_pass(run, as_reported); }});
  add_gradient_check(failure, "a_every_replica_contributes", {.replica_counts = one_to_four});

  const Json pytorch = load_reference("blstm_ctc.json");
  for (const Json& entry : pytorch["cases"]) {
    const Scenario scenario{.shape = {.channels = 3, .features = 9, .hidden = 3, .projected = 4, .classes = 4},
                            .lengths = pytorch["encoded_lengths"],
                            .targets = entry["targets"],
                            .replica_counts = one_to_four,
                            .recorded = pytorch};
    add_gradient_check(failure, "b_pytorch_" + entry["name"].get<std::string>(), scenario, entry["grads"]);
  }

  // cuDNN takes another algorithm for packed input than for plain.
  for (const std::string cell : {"lstm", "gru", "rnn"}) {
    // A quarter of the report's width, which keeps the case quick.
    const Shape two_layers{.cell = cell, .layers = 2, .channels = 32, .features = 320, .hidden = 32};
    const Shape unpacked{.cell = cell, .packed = false, .channels = 32, .features = 320, .hidden = 32};
    const std::vector<WayIn> ways = cell == "lstm" ? kOtherWays : std::vector<WayIn>();
    add_gradient_check(failure, "c_" + cell + "_two_layers", {.shape = two_layers, .other_ways = ways});
    add_gradient_check(failure, "c_" + cell + "_unpacked", {.shape = unpacked});
    add_gradient_check(failure, "c_" + cell + "_fp16",
                       {.shape = two_layers, .precision = at::kHalf, .other_ways = ways});
  }
}

}  // namespace ampguard::harness

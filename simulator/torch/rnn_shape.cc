#include "simulator/torch/rnn_shape.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

namespace ampguard::simulator {
namespace {

struct Place {
  std::vector<int64_t> sizes;
  int64_t offset = 0;

  bool is_bias() const { return sizes.size() == 1; }
  int64_t end() const { return offset + c10::multiply_integers(sizes); }
  at::Tensor in(const at::Tensor& buffer) const { return buffer.slice(0, offset, end()).view(sizes); }
};

std::vector<Place> places_of(const RnnShape& shape, bool with_biases) {
  const int64_t gates = shape.hidden_size * (shape.cell == Cell::kLstm ? 4 : shape.cell == Cell::kGru ? 3 : 1);
  const int64_t directions = shape.bidirectional ? 2 : 1;
  const int64_t state = shape.projection_size > 0 ? shape.projection_size : shape.hidden_size;
  std::vector<Place> places;
  for (int64_t part = 0; part < shape.layers * directions; ++part) {
    places.push_back({{gates, part < directions ? shape.input_size : state * directions}});
    places.push_back({{gates, state}});
    if (with_biases) places.insert(places.end(), 2, {{gates}});
    if (shape.projection_size > 0) places.push_back({{state, shape.hidden_size}});
  }
  int64_t offset = 0;
  for (const bool biases : {false, true}) {
    for (Place& place : places) {
      if (place.is_bias() != biases) continue;
      place.offset = offset;
      offset = place.end();
    }
  }
  return places;
}

// Runs one layer in both directions. `state` is the hidden state and, for an LSTM, the cell.
std::vector<at::Tensor> run_layer(const RnnCall& call, const at::Tensor& input, at::TensorList state,
                                  at::TensorList weights) {
  const bool both = call.shape.bidirectional;
  const auto run = [&](const auto& op, const auto& first_state) {
    const auto results = call.batch_sizes.empty()
                             ? op(input, first_state, weights, true, 1, 0.0, true, both, call.batch_first)
                             : op(input, at::tensor(call.batch_sizes), first_state, weights, true, 1, 0.0, true, both);
    return std::apply([](const auto&... each) { return std::vector<at::Tensor>{each...}; }, results);
  };
  switch (call.shape.cell) {
    case Cell::kLstm:
      return run([](const auto&... all) { return at::lstm(all...); }, state);
    case Cell::kGru:
      return run([](const auto&... all) { return at::gru(all...); }, state[0]);
    case Cell::kTanh:
      return run([](const auto&... all) { return at::rnn_tanh(all...); }, state[0]);
    default:
      return run([](const auto&... all) { return at::rnn_relu(all...); }, state[0]);
  }
}

}  // namespace

int64_t RnnShape::buffer_size() const {
  int64_t size = 0;
  for (const Place& place : places_of(*this, /*with_biases=*/true)) size = std::max(size, place.end());
  return size;
}

std::vector<at::Tensor> RnnShape::weights_in(const at::Tensor& buffer) const {
  std::vector<at::Tensor> weights;
  for (const Place& place : places_of(*this, has_biases)) {
    weights.push_back(place.in(buffer));
  }
  return weights;
}

at::Tensor RnnShape::packed(at::TensorList weights, at::ScalarType type) const {
  at::Tensor buffer = at::zeros({buffer_size()}, weights[0].options().dtype(type));
  for (size_t index = 0; const Place& place : places_of(*this, has_biases)) place.in(buffer).copy_(weights.at(index++));
  return buffer;
}

at::Tensor RnnShape::buffer_under(at::TensorList weights) const {
  const at::Tensor whole = at::empty({0}, weights[0].options()).set_(weights[0].storage());
  if (whole.numel() < buffer_size()) return {};
  for (size_t index = 0; const at::Tensor& place : weights_in(whole)) {
    const at::Tensor& weight = weights.at(index++);
    if (weight.const_data_ptr() != place.const_data_ptr() || !weight.is_contiguous()) return {};
  }
  return whole.narrow(0, 0, buffer_size());
}

std::vector<at::Tensor> RnnCall::compute(const std::vector<at::Tensor>& operands, uint64_t dropout_seed) const {
  // cuDNN computes narrow types in fp32.
  const at::ScalarType type = operands[0].scalar_type();
  const at::ScalarType wide = type == at::kDouble ? at::kDouble : at::kFloat;
  RnnShape with_biases = shape;
  with_biases.has_biases = true;
  const std::vector<at::Tensor> weights = with_biases.weights_in(operands[1].to(wide));
  const size_t per_layer = weights.size() / shape.layers;
  const size_t states = shape.cell == Cell::kLstm ? 2 : 1;
  const at::Generator masks = at::detail::createCPUGenerator(dropout_seed);

  at::Tensor values = operands[0].to(wide);
  std::vector<std::vector<at::Tensor>> last_states(states);
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    if (layer > 0 && dropout > 0) {
      values = values * at::empty(values.sizes(), wide).bernoulli_(1 - dropout, masks) *
               (dropout < 1 ? 1 / (1 - dropout) : 0);
    }
    std::vector<at::Tensor> first_state(states);
    for (size_t state = 0; state < states; ++state)
      first_state[state] = operands[2 + state].to(wide).chunk(shape.layers)[layer];
    const auto results =
        run_layer(*this, values, first_state, at::TensorList(weights).slice(layer * per_layer, per_layer));
    values = results[0];
    for (size_t state = 0; state < states; ++state) last_states[state].push_back(results[1 + state]);
  }
  return {values.to(type), at::cat(last_states[0]).to(type),
          states > 1 ? at::cat(last_states[1]).to(type) : at::Tensor()};
}

}  // namespace ampguard::simulator

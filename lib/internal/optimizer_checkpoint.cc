#include "ampguard/internal/optimizer_checkpoint.h"

#include <ATen/ops/tensor.h>
#include <torch/serialize/archive.h>

#include <sstream>
#include <typeinfo>

#include "ampguard/internal/state_reader.h"
#include "ampguard/optim/optimizers.h"

namespace ampguard::internal {
namespace {

at::Tensor bytes_of(const std::string& text) {
  return at::tensor(std::vector<uint8_t>(text.begin(), text.end()), at::kByte);
}

std::string text_of(const at::Tensor& bytes) {
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

// LibTorch's own load checks neither the class nor the shapes.
std::string layout_of(const torch::optim::Optimizer& optimizer) {
  std::string layout = c10::demangle(typeid(optimizer).name());
  for (const auto& group : optimizer.param_groups()) {
    layout += " |";
    for (const at::Tensor& parameter : group.params()) layout += c10::str(" ", parameter.sizes());
  }
  return layout;
}

}  // namespace

NamedTensors optimizer_state(const torch::optim::Optimizer& optimizer, const StockMasters& masters) {
  if (const auto* ours = dynamic_cast<const Optimizer*>(&optimizer)) return ours->state_dict();
  torch::serialize::OutputArchive archive(std::make_shared<torch::jit::CompilationUnit>());
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  std::vector<double> rates;
  for (const auto& group : optimizer.param_groups()) rates.push_back(group.options().get_lr());

  NamedTensors state = {{"stock/layout", bytes_of(layout_of(optimizer))},
                        {"stock/archive", bytes_of(stream.str())},
                        {"stock/rates", at::tensor(rates, at::kDouble)}};
  for (int index = 0; const at::Tensor& parameter : parameters_of(optimizer)) {
    const std::string key = c10::str("stock/master/", index++);
    if (const at::Tensor master = masters.find(parameter); master.defined()) state.insert(key, master);
  }
  return state;
}

void load_optimizer_state(torch::optim::Optimizer& optimizer, StockMasters& masters, const NamedTensors& state) {
  if (auto* ours = dynamic_cast<Optimizer*>(&optimizer)) {
    ours->load_state_dict(state);
    return;
  }
  StateReader reader(state, "the optimizer's saved state");
  TORCH_CHECK_VALUE(reader.has("stock/layout") && text_of(reader.any("stock/layout")) == layout_of(optimizer),
                    "it was saved with another kind of optimizer, or with other parameter groups");
  const at::Tensor rates = reader.required("stock/rates", {std::ssize(optimizer.param_groups())}, at::kDouble);
  const Tensors parameters = parameters_of(optimizer);
  StockMasters loaded;
  for (int index = 0; const at::Tensor& parameter : parameters) {
    const at::Tensor master = reader.optional(c10::str("stock/master/", index++), parameter.sizes(), at::kFloat);
    if (master.defined()) loaded.set(parameter, master);
  }
  torch::serialize::InputArchive archive;
  std::istringstream stream(text_of(reader.any("stock/archive")));
  archive.load_from(stream, parameters.front().device());
  reader.check_all_used();

  auto previous = std::exchange(optimizer.state(), {});
  try {
    optimizer.load(archive);
  } catch (...) {
    optimizer.state() = std::move(previous);
    throw;
  }
  // Some releases of LibTorch do not load a group's options.
  for (int64_t index = 0; auto& group : optimizer.param_groups()) group.options().set_lr(rates[index++].item<double>());
  masters = std::move(loaded);
}

}  // namespace ampguard::internal

#include "simulator/core/capture.h"

#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "kernels/emulator/emulator.h"
#include "simulator/core/arena.h"
#include "simulator/simulator.h"

namespace ampguard::simulator {
namespace {

// This map says of each allocation in a graph's pool whether the program has released it.
std::map<const void*, bool>& pooled() {
  static auto* const only = new std::map<const void*, bool>;
  return *only;
}

Allocation live_allocation(const void* address) { return allocation_at(address).value_or(Allocation{}); }
bool is_alive(const Allocation& allocation) { return live_allocation(allocation.begin).serial == allocation.serial; }

}  // namespace

struct Node {
  const char* name = "";
  std::vector<std::pair<Allocation, Use>> touches = {};
  std::function<void(const Work&)> work = nullptr;
};

struct Graph {
  Graph(Stream on, uint64_t its_number) : stream(on), number(its_number) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() {
    const auto lock = lock_machine();
    for (void* memory : pool) {
      if (pooled().extract(memory).mapped()) release(memory);
    }
  }

  void spoil_pool() const {
    for (const void* memory : pool)
      std::memset(behind(memory), kernels::emulator::kPoison, live_allocation(memory).bytes);
  }

  void undo_writes() {
    for (const auto& [allocation, bytes] : std::exchange(overwritten, {})) {
      if (is_alive(allocation)) std::memcpy(behind(allocation.begin), bytes.data(), bytes.size());
    }
    spoil_pool();
  }

  void replay() const {
    const auto lock = lock_machine();
    const Work launch = queue(current_stream(stream.device), "a graph's replay");
    spoil_pool();
    for (const Node& node : nodes) {
      for (const auto& [allocation, use] : node.touches) {
        if (!is_alive(allocation))
          throw std::runtime_error(std::string(node.name) + " is replayed on memory that has been freed");
        touch(launch, allocation.begin, use);
      }
      node.work(launch);
    }
  }

  Stream stream;
  uint64_t number;
  std::vector<Node> nodes;
  std::vector<void*> pool;
  std::vector<std::shared_ptr<void>> user_objects;
  std::vector<std::pair<Allocation, std::vector<char>>> overwritten;  // The latest comes first.
  std::string error;
};

namespace {

Graph* capturing = nullptr;
uint64_t captures = 0;
thread_local bool is_relaxed = false;

}  // namespace

uint64_t capture_on(Stream stream) {
  const auto lock = lock_machine();
  return capturing != nullptr && capturing->stream == stream ? capturing->number : 0;
}

void add_node(const char* name) {
  const auto lock = lock_machine();
  capturing->nodes.push_back({.name = name});
}

void add_touch(const void* address, Use use) {
  const auto lock = lock_machine();
  const Allocation found = live_allocation(address);
  capturing->nodes.back().touches.emplace_back(found, use);
  if (use != Use::kWrite || pooled().contains(found.begin)) return;
  const auto* bytes = static_cast<const char*>(behind(found.begin));
  capturing->overwritten.emplace(capturing->overwritten.begin(), found, std::vector<char>(bytes, bytes + found.bytes));
}

void replay_with(std::function<void(const Work&)> work) {
  const auto lock = lock_machine();
  capturing->nodes.back().work = std::move(work);
}

void hold_in_graph(std::shared_ptr<void> object) {
  const auto lock = lock_machine();
  if (capturing == nullptr) throw std::runtime_error("invalid argument");
  capturing->user_objects.push_back(std::move(object));
}

void add_to_pool(void* memory) {
  capturing->pool.push_back(memory);
  pooled()[memory] = false;
}

bool stays_in_pool(void* released) {
  const auto found = pooled().find(released);
  if (found != pooled().end()) found->second = true;
  return found != pooled().end();
}

void end_capture_in_error(const char* call) {
  const auto lock = lock_machine();
  const std::string error = std::string("CUDA error: operation not permitted when stream is capturing: ") + call;
  if (capturing != nullptr && capturing->error.empty()) capturing->error = error;
  throw std::runtime_error(error);
}

void refuse_during_capture(const char* call) {
  const auto lock = lock_machine();
  if (capturing != nullptr && !is_relaxed) end_capture_in_error(call);
}

bool exchange_relaxed_mode(bool relaxed) { return std::exchange(is_relaxed, relaxed); }

Capture::Capture() {
  const Stream stream = current_stream(current_device());
  if (stream.index == 0) throw std::runtime_error("CUDA graphs must be captured on a non-default stream");
  refuse_during_capture("another capture");
  graph_ = std::make_shared<Graph>(stream, ++captures);
  capturing = graph_.get();
}

Capture::~Capture() { stop(); }

void Capture::stop() {
  const auto lock = lock_machine();
  if (capturing == graph_.get()) std::exchange(capturing, nullptr)->undo_writes();
}

std::function<void()> Capture::end() {
  stop();
  if (!graph_->error.empty()) throw std::runtime_error(graph_->error);
  for (const Node& node : graph_->nodes) {
    if (!node.work) throw std::runtime_error(std::string("the simulator cannot replay ") + node.name);
  }
  return [graph = graph_] { graph->replay(); };
}

std::function<void()> capture(const std::function<void()>& work) {
  Capture under_way;
  work();
  return under_way.end();
}

}  // namespace ampguard::simulator

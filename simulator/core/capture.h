// CUDA graphs: what the rest of the simulator tells a capture that is under way. There is at most one, on one stream.
//
// An operator still runs while it is captured, because that is how its results get their shapes. What it wrote is put
// back when the capture ends.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "simulator/core/memory.h"

namespace ampguard::simulator {

struct Graph;

// Records what is queued on the current stream until it ends.
class Capture {
 public:
  Capture();
  ~Capture();
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  // Gives the replay, or throws what CUDA would have refused.
  std::function<void()> end();

 private:
  void stop();

  std::shared_ptr<Graph> graph_;
};

// A number for the capture on `stream`, or 0.
uint64_t capture_on(Stream stream);

// A node is one piece of work. The other two are about the last one. Without replay_with(), the capture fails.
void add_node(const char* name);
void add_touch(const void* address, Use use);
void replay_with(std::function<void(const Work&)> work);

// The graph keeps `object` until it is destroyed.
void hold_in_graph(std::shared_ptr<void> object);

// Memory that is allocated in a capture belongs to the graph, and is released only when both are done with it. As
// unluckily as LibTorch allows, it counts as having served the graph's earlier work too, so each replay spoils it
// first.
void add_to_pool(void* memory);
bool stays_in_pool(void* released);

// Throws, and a capture that is under way can no longer end well.
[[noreturn]] void end_capture_in_error(const char* call);
// The same, but only during a capture, and not on a thread in the relaxed mode.
void refuse_during_capture(const char* call);
bool exchange_relaxed_mode(bool relaxed);

}  // namespace ampguard::simulator

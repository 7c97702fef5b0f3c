// The rest of the simulator reports to a CUDA graph's capture through this header. At most one capture is under way, on
// one stream.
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

// A Capture records what is queued on the current stream until it ends.
class Capture {
 public:
  Capture();
  ~Capture();
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  // Returns the replay, or throws what CUDA would have refused.
  std::function<void()> end();

 private:
  void stop();

  std::shared_ptr<Graph> graph_;
};

// Returns a number for the capture on `stream`, or 0 if there is none.
uint64_t capture_on(Stream stream);

// A node is one piece of work. The two functions after add_node() describe the latest node, and the capture fails if a
// node gets no replay_with().
void add_node(const char* name);
void add_touch(const void* address, Use use);
void replay_with(std::function<void(const Work&)> work);

// The graph keeps `object` until it is destroyed.
void hold_in_graph(std::shared_ptr<void> object);

// Memory that is allocated in a capture belongs to the graph, and is released only when the graph and the program are
// both done with it. In the worst case that LibTorch allows, it also served the graph's earlier work, so each replay
// spoils it first.
void add_to_pool(void* memory);
bool stays_in_pool(void* released);

// Throws, and makes a capture that is under way fail.
[[noreturn]] void end_capture_in_error(const char* call);
// Does as end_capture_in_error() does, but only during a capture, and not on a thread in the relaxed mode.
void refuse_during_capture(const char* call);
bool exchange_relaxed_mode(bool relaxed);

}  // namespace ampguard::simulator

// This file runs NCCL's collectives between processes, and enforces the rules of its user guide:
// - A communicator belongs to the device that was current when it was made, and no two of its ranks share one.
// - A collective's stream and buffers are on that device, and its buffers overlap only in the documented in-place form.
// - Every rank makes the same calls in the same order, and only one thread uses a communicator at a time.
// - A call returns once it is queued. Its buffers are in use until its stream has come to its end.
#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <set>
#include <stdexcept>
#include <string_view>
#include <thread>

#include "simulator/core/memory.h"
#include "simulator/cuda/mailbox.h"
#include "simulator/cuda/runtime.h"
#include "simulator/simulator.h"

struct ncclComm {  // NOLINT(readability-identifier-naming)
  ampguard::simulator::Mailbox mailbox;
  int rank = 0;
  int size = 1;
  int device = 0;
  int64_t calls = 0;
  std::mutex one_thread = {};
  std::atomic<ncclResult_t> error = ncclSuccess;
};

namespace ampguard::simulator {
namespace {

enum class Kind : uint8_t { kAllReduce, kReduceScatter, kAllGather, kBroadcast };

struct Collective {
  Kind kind;
  const void* from;
  void* to;
  size_t count;  // The count is that of one rank's part.
  ncclDataType_t type;
  int root = 0;

  const char* name() const {
    constexpr std::array kNames = {"ncclAllReduce", "ncclReduceScatter", "ncclAllGather", "ncclBroadcast"};
    return kNames.at(static_cast<size_t>(kind));
  }
  size_t part_bytes() const { return count * std::array<size_t, 4>{1, 8, 4, 8}.at(type); }
  // The signature holds all that the ranks have to agree on.
  std::string signature() const {
    constexpr std::array kTypes = {" uint8", " int64", " float32", " float64"};
    return name() + (" of " + std::to_string(count)) + kTypes.at(type) +
           (kind == Kind::kBroadcast ? " from rank " + std::to_string(root) : "");
  }
};

std::atomic<bool> network_is_down = false;
thread_local std::string last_error;

ncclResult_t result_of(const std::function<void()>& call) {
  try {
    call();
    return ncclSuccess;
  } catch (const std::exception& error) {
    last_error = error.what();
    return ncclInvalidUsage;
  }
}

template <class T>
void add(char* sum, const char* term, size_t count) {
  for (size_t index = 0; index < count; ++index) {
    T value;
    std::memcpy(&value, term + (index * sizeof(T)), sizeof(T));
    reinterpret_cast<T*>(sum)[index] += value;
  }
}

void combine(const Collective& call, int my_rank, const std::vector<std::string_view>& inputs, char* output) {
  const size_t part = call.part_bytes();
  const size_t offset = call.kind == Kind::kReduceScatter ? my_rank * part : 0;
  constexpr std::array kAdders = {add<uint8_t>, add<int64_t>, add<float>, add<double>};
  for (size_t rank = 0; rank < inputs.size(); ++rank) {
    if (call.kind == Kind::kAllGather) {
      inputs[rank].copy(output + (rank * part), part);
    } else if (rank == static_cast<size_t>(call.root)) {
      inputs[rank].copy(output, part, offset);
    } else if (call.kind != Kind::kBroadcast) {
      kAdders.at(call.type)(output, inputs[rank].data() + offset, call.count);
    }
  }
}

bool try_to_finish(ncclComm& group, int64_t round, const Collective& call, char* output) {
  if (network_is_down || group.error != ncclSuccess) return false;
  const std::optional<std::vector<std::string>> messages = group.mailbox.take(round);
  if (!messages) return false;
  std::vector<std::string_view> inputs;
  for (const std::string& message : *messages) {
    const std::string theirs = message.substr(0, message.find('\n'));
    if (theirs != call.signature()) {
      report_finding("collective " + std::to_string(round) + " is " + call.signature() + " on rank " +
                     std::to_string(group.rank) + ", but " + theirs + " on rank " + std::to_string(inputs.size()));
      group.error = ncclInvalidUsage;
      return false;
    }
    inputs.push_back(std::string_view(message).substr(theirs.size() + 1));
  }
  combine(call, group.rank, inputs, output);
  return true;
}

void start(const Collective& call, ncclComm& group, Stream stream) {
  const std::unique_lock alone(group.one_thread, std::try_to_lock);
  if (!alone) throw std::runtime_error("two threads use one communicator at the same time");
  if (stream.device != group.device) {
    throw std::runtime_error("the communicator is on cuda:" + std::to_string(group.device) + ", but " + call.name() +
                             " is given " + name_of(stream));
  }
  const size_t part = call.part_bytes();
  const size_t sent = call.kind == Kind::kReduceScatter ? part * group.size : part;
  const size_t received = call.kind == Kind::kAllGather ? part * group.size : part;
  check_on_device("a collective's input", call.from, sent, group.device);
  check_on_device("a collective's output", call.to, received, group.device);
  const auto* from = static_cast<const char*>(call.from);
  const auto* to = static_cast<const char*>(call.to);
  const bool in_place = from + (sent > part ? group.rank * part : 0) == to + (received > part ? group.rank * part : 0);
  if (!in_place && from < to + received && to < from + sent) {
    throw std::runtime_error("a collective's buffers overlap, and not as its in-place form asks");
  }

  const Work work = queue(stream, call.name());
  const int64_t round = ++group.calls;
  const auto* input = static_cast<const char*>(touch(work, from, Use::kRead));
  group.mailbox.send(round, (call.signature() + '\n').append(input, sent));
  auto* output = static_cast<char*>(touch(work, to, Use::kWrite));
  defer(work, allocation_at(to)->begin,
        [&group, round, call, output] { return try_to_finish(group, round, call, output); });
}

ncclResult_t run(const Collective& call, ncclComm_t group, cudaStream_t stream) {
  return result_of([&] {
    if (call.count > 0) start(call, *group, stream_of(stream));
  });
}

}  // namespace

void break_nccl() { network_is_down = true; }

}  // namespace ampguard::simulator

using namespace ampguard::simulator;

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error" : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*unused*/) { return last_error.c_str(); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* error) {
  *error = network_is_down ? ncclRemoteError : communicator->error.load();
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const auto now = static_cast<long long>(std::chrono::steady_clock::now().time_since_epoch().count());
  std::snprintf(id->internal.data(), id->internal.size(), "%d-%lld", getpid(), now);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int size, ncclUniqueId id, int rank) {
  return result_of([&] {
    const Mailbox mailbox(id.internal.data(), rank, size);
    mailbox.send(0, std::to_string(current_device()));
    std::optional<std::vector<std::string>> devices;
    while (!(devices = mailbox.take(0))) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (std::set(devices->begin(), devices->end()).size() < devices->size()) {
      throw std::runtime_error("two ranks of one communicator are on the same device");
    }
    *communicator = new ncclComm{.mailbox = mailbox, .rank = rank, .size = size, .device = current_device()};
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t /*op*/,
                           ncclComm_t communicator, cudaStream_t stream) {
  return run({Kind::kAllReduce, from, to, count, type}, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t /*op*/,
                               ncclComm_t communicator, cudaStream_t stream) {
  return run({Kind::kReduceScatter, from, to, count, type}, communicator, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
  return run({Kind::kAllGather, from, to, count, type}, communicator, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  return run({Kind::kBroadcast, from, to, count, type, root}, communicator, stream);
}

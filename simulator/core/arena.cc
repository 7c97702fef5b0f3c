#include "simulator/core/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <csignal>
#include <map>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "simulator/core/machine.h"

namespace ampguard::simulator {
namespace {

// The arena reserves only address space. A page takes memory once it has been used.
constexpr size_t kArenaBytes = size_t{32} << 30;

void check_system_call(bool succeeded, const char* call) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), std::string("the simulator's ") + call);
}

struct Arena {
  Arena() {
    void* first = mmap(nullptr, kArenaBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    check_system_call(first != MAP_FAILED, "mmap");
    madvise(first, kArenaBytes, MADV_DONTDUMP);
    // With an old size of 0 this maps the same pages a second time.
    void* second = mremap(first, 0, kArenaBytes, MREMAP_MAYMOVE);
    check_system_call(second != MAP_FAILED, "mremap");
    hidden = static_cast<char*>(first);
    visible = static_cast<char*>(second);
    set_openness({visible, kArenaBytes}, Openness::kClosed);
  }

  char* hidden = nullptr;
  char* visible = nullptr;
  size_t used = 0;
  std::map<size_t, std::vector<char*>> free_by_size;
};

Arena& arena() {
  static auto* const only = new Arena;
  return *only;
}

bool (*page_fault_handler)(const void*) = nullptr;
struct sigaction earlier_action = {};

void on_signal(int signal, siginfo_t* info, void* /*context*/) {
  const bool from_an_access = info->si_code > 0;
  if (from_an_access && is_in_arena(info->si_addr) && page_fault_handler(info->si_addr)) return;
  sigaction(signal, &earlier_action, nullptr);
  if (!from_an_access) raise(signal);
}

}  // namespace

Pages take_pages(size_t bytes) {
  const auto lock = lock_machine();
  const size_t rounded = std::bit_ceil(std::clamp<size_t>(bytes, getpagesize(), 2 * kArenaBytes));
  if (std::vector<char*>& free = arena().free_by_size[rounded]; !free.empty()) {
    const Pages pages = {free.back(), rounded};
    free.pop_back();
    return pages;
  }
  if (rounded > kArenaBytes - arena().used) {
    throw std::runtime_error("CUDA out of memory. Tried to allocate " + std::to_string(bytes) + " bytes");
  }
  arena().used += rounded;
  return {arena().visible + arena().used - rounded, rounded};
}

void give_back(Pages pages) {
  const auto lock = lock_machine();
  arena().free_by_size[pages.bytes].push_back(pages.begin);
}

void set_openness(Pages pages, Openness openness) {
  constexpr std::array kProtections = {PROT_NONE, PROT_READ, PROT_READ | PROT_WRITE};
  check_system_call(mprotect(pages.begin, pages.bytes, kProtections.at(static_cast<size_t>(openness))) == 0,
                    "mprotect");
}

bool is_in_arena(const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(arena().visible) < kArenaBytes;
}

void* behind(const void* address) {
  if (!is_in_arena(address)) return const_cast<void*>(address);
  return arena().hidden + (static_cast<const char*>(address) - arena().visible);
}

void handle_page_faults_with(bool (*handler)(const void* address)) {
  page_fault_handler = handler;
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO;
  check_system_call(sigaction(SIGSEGV, &action, &earlier_action) == 0, "sigaction");
}

}  // namespace ampguard::simulator

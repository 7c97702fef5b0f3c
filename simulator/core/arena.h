// The arena holds the pages behind device memory and pinned memory. They are mapped twice. At the addresses that
// programs see, an access is a page fault unless the page has been opened. The simulator itself uses the other mapping.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ampguard::simulator {

struct Pages {
  char* begin = nullptr;
  size_t bytes = 0;
};

// Returns closed pages of at least `bytes`. Throws when there is no room.
Pages take_pages(size_t bytes);
// The pages have to be closed.
void give_back(Pages pages);

enum class Openness : uint8_t { kClosed, kReadable, kWritable };
void set_openness(Pages pages, Openness openness);

bool is_in_arena(const void* address);
// Returns where the simulator finds the byte at `address`. An address outside the arena stays as it is.
void* behind(const void* address);

// `handler` is called on the thread that touched a page which is not open enough, and the access is then tried again.
// If it returns false, the process ends as for any other segmentation fault.
void handle_page_faults_with(bool (*handler)(const void* address));

}  // namespace ampguard::simulator

#include "ampguard/diagnose/internal/call_stack.h"

#include <c10/util/Type.h>
#include <dlfcn.h>
#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <mutex>

namespace ampguard::internal {
namespace {

template <class Entry>
std::vector<Entry> entries_at(std::ifstream& file, uint64_t offset, uint64_t count) {
  std::vector<Entry> entries(count);
  file.seekg(static_cast<std::streamoff>(offset));
  file.read(reinterpret_cast<char*>(entries.data()), static_cast<std::streamsize>(count * sizeof(Entry)));
  return file ? entries : std::vector<Entry>();
}

// dladdr() knows only exported names, and a program exports none of its own.
std::string name_in_symbol_table(const link_map& object, uintptr_t address) {
  std::ifstream file(*object.l_name != '\0' ? object.l_name : "/proc/self/exe", std::ios::binary);
  const auto header = entries_at<ElfW(Ehdr)>(file, 0, 1);
  if (header.empty()) return "";
  const auto sections = entries_at<ElfW(Shdr)>(file, header[0].e_shoff, header[0].e_shnum);
  const auto table = std::ranges::find(sections, SHT_SYMTAB, &ElfW(Shdr)::sh_type);
  if (table == sections.end()) return "";
  for (const auto& symbol : entries_at<ElfW(Sym)>(file, table->sh_offset, table->sh_size / sizeof(ElfW(Sym)))) {
    if (symbol.st_value != address - object.l_addr || ELF64_ST_TYPE(symbol.st_info) != STT_FUNC) continue;
    std::string name;
    file.seekg(static_cast<std::streamoff>(sections.at(table->sh_link).sh_offset + symbol.st_name));
    std::getline(file, name, '\0');
    return name;
  }
  return "";
}

}  // namespace

CallStack current_call_stack() {
  CallStack stack;
  const auto add_frame = [](_Unwind_Context* frame, void* list) {
    static_cast<CallStack*>(list)->push_back(
        {.function = _Unwind_GetRegionStart(frame), .call_site = _Unwind_GetIP(frame)});
    return _URC_NO_REASON;
  };
  _Unwind_Backtrace(add_frame, &stack);
  std::ranges::reverse(stack);
  return stack;
}

std::string name_of_function(uintptr_t address) {
  static std::mutex mutex;
  static std::map<uintptr_t, std::string> known;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = known.try_emplace(address);
  Dl_info info = {};
  void* object = nullptr;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the unwinder gives addresses as integers
  const auto* function = reinterpret_cast<const void*>(address);
  if (is_new && dladdr1(function, &info, &object, RTLD_DL_LINKMAP) != 0) {
    const std::string name =
        info.dli_saddr == function ? info.dli_sname : name_in_symbol_table(*static_cast<link_map*>(object), address);
    entry->second = c10::demangle(name.c_str());
  }
  return entry->second;
}

}  // namespace ampguard::internal

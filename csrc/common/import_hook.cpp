#include "common/import_hook.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <vector>

#include "common/bytes.h"
#include "common/error.h"

namespace ucc_safe {
namespace {

struct Search {
  std::string_view library;
  std::string_view symbol;
  std::vector<void**> slots;  // in the global offset tables
};

// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers
void find_slots(ElfW(Addr) base, const ElfW(Phdr) & dynamic, Search& search) {
  std::map<ElfW(Sxword), ElfW(Addr)> tags;
  for (const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(base + dynamic.p_vaddr);
       entry->d_tag != DT_NULL; ++entry) {
    tags[entry->d_tag] = entry->d_un.d_ptr;
  }
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(tags[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(tags[DT_STRTAB]);
  for (const auto& [table, bytes] : {std::pair(DT_RELA, DT_RELASZ), {DT_JMPREL, DT_PLTRELSZ}}) {
    for (const ElfW(Rela) & relocation : std::span(reinterpret_cast<const ElfW(Rela)*>(tags[table]),
                                                   tags[bytes] / sizeof(ElfW(Rela)))) {
      if (search.symbol == names + symbols[ELF64_R_SYM(relocation.r_info)].st_name) {
        search.slots.push_back(reinterpret_cast<void**>(base + relocation.r_offset));
      }
    }
  }
}

void make_writable(void** slot) {
  const auto page = round_down(reinterpret_cast<std::uintptr_t>(slot), getpagesize());
  check_system(mprotect(reinterpret_cast<void*>(page), getpagesize(), PROT_READ | PROT_WRITE),
               "mprotect");
}
// NOLINTEND(performance-no-int-to-ptr)

int visit_library(dl_phdr_info* library, std::size_t /*size*/, void* argument) {
  auto& search = *static_cast<Search*>(argument);
  if (std::filesystem::path(library->dlpi_name).filename().string().starts_with(search.library)) {
    for (const ElfW(Phdr) & segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
      if (segment.p_type == PT_DYNAMIC) {
        find_slots(library->dlpi_addr, segment, search);
      }
    }
  }
  return 0;
}

}  // namespace

bool redirect_import(std::string_view library, std::string_view symbol, void* function) {
  Search search{library, symbol, {}};
  dl_iterate_phdr(visit_library, &search);
  for (void** slot : search.slots) {
    make_writable(slot);
    *slot = function;
  }
  return !search.slots.empty();
}

}  // namespace ucc_safe

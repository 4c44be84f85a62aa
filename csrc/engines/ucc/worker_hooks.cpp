#include "engines/ucc/worker_hooks.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <map>

#include "common/bytes.h"

namespace ucc_safe::ucc {
namespace {

thread_local WorkerScope* scope = nullptr;
Library ucp;  // set once, before the hooks

bool is_in(WorkerScope::Mode mode) { return scope != nullptr && scope->mode == mode; }

ucs_status_t create_worker(ucp_context_h context, const ucp_worker_params_t* params,
                           ucp_worker_h* worker) {
  const ucs_status_t status = ucp.ucp_worker_create(context, params, worker);
  if (status == UCS_OK && is_in(WorkerScope::Mode::Record)) {
    scope->workers.push_back(*worker);
  }
  return status;
}

void destroy_worker(ucp_worker_h worker) {
  if (is_in(WorkerScope::Mode::Record)) {
    std::erase(scope->workers, worker);
  }
  if (!is_in(WorkerScope::Mode::Destroyed)) {
    ucp.ucp_worker_destroy(worker);
  }
}

ucs_status_ptr_t close_endpoint(ucp_ep_h endpoint, const ucp_request_param_t* params) {
  return is_in(WorkerScope::Mode::Destroyed) ? nullptr : ucp.ucp_ep_close_nbx(endpoint, params);
}

// The entries of the library's global offset table for the functions that it imports.
// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers
std::map<std::string_view, void**> imports_of(const link_map& library) {
  std::map<ElfW(Sxword), ElfW(Addr)> tags;
  for (const ElfW(Dyn)* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    tags[entry->d_tag] = entry->d_un.d_ptr;
  }
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(tags[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(tags[DT_STRTAB]);
  std::map<std::string_view, void**> imports;
  for (const auto& [table, bytes] : {std::pair(DT_RELA, DT_RELASZ), {DT_JMPREL, DT_PLTRELSZ}}) {
    for (const ElfW(Rela) & relocation : std::span(reinterpret_cast<const ElfW(Rela)*>(tags[table]),
                                                   tags[bytes] / sizeof(ElfW(Rela)))) {
      imports[names + symbols[ELF64_R_SYM(relocation.r_info)].st_name] =
          reinterpret_cast<void**>(library.l_addr + relocation.r_offset);
    }
  }
  return imports;
}

bool make_writable(void** slot) {
  const auto page = round_down(reinterpret_cast<std::uintptr_t>(slot), getpagesize());
  return slot != nullptr &&
         mprotect(reinterpret_cast<void*>(page), getpagesize(), PROT_READ | PROT_WRITE) == 0;
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace

void hook_workers(const Library& library) {
  const auto file =
      std::filesystem::path(library.ucc_path).replace_filename("ucc/libucc_tl_ucp.so");
  void* const plugin = dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  link_map* map = nullptr;
  if (plugin == nullptr || dlinfo(plugin, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) {
    return;
  }
  ucp = library;
  auto imports = imports_of(*map);
  const std::map<void**, void*> hooks{
      {imports["ucp_worker_create"], reinterpret_cast<void*>(create_worker)},
      {imports["ucp_worker_destroy"], reinterpret_cast<void*>(destroy_worker)},
      {imports["ucp_ep_close_nbx"], reinterpret_cast<void*>(close_endpoint)}};
  if (std::ranges::all_of(hooks, [](const auto& hook) { return make_writable(hook.first); })) {
    for (const auto& [slot, function] : hooks) {
      *slot = function;
    }
  }
}

WorkerScope::WorkerScope(Mode mode, std::vector<ucp_worker_h>& workers)
    : mode(mode), workers(workers) {
  scope = this;
}

WorkerScope::~WorkerScope() { scope = nullptr; }

}  // namespace ucc_safe::ucc

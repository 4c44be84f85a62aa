#include "engines/ucc/library.h"

#include <dlfcn.h>
#include <link.h>

#include <csignal>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>

#include "common/error.h"
#include "common/process.h"
#include "common/scope_exit.h"
#include "common/text.h"
#include "engines/ucc/log_hook.h"
#include "engines/ucc/worker_hooks.h"

namespace ucc_safe::ucc {
namespace {

using std::filesystem::path;

// Older versions abort the process when an RDMA link is lost.
constexpr std::array<unsigned, 3> kOldestUcx{1, 22, 0};

struct State {
  std::mutex mutex;
  std::vector<std::string> paths;
  std::optional<Library> library;
  ForkGuard loaded_in;
};

State& state() {
  static auto* state = new State;
  return *state;
}

// Restores the application's signal handlers, which UCX replaces when it loads.
auto keep_signal_handlers() {
  std::map<int, struct sigaction> actions;
  for (const int signal : {SIGHUP, SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
    sigaction(signal, nullptr, &actions[signal]);
  }
  return ScopeExit([actions] {
    for (const auto& [signal, action] : actions) {
      sigaction(signal, &action, nullptr);
    }
  });
}

void* already_loaded(const path& file) {
  return dlopen(file.filename().c_str(), RTLD_NOW | RTLD_NOLOAD);
}

path path_of(void* handle) {
  link_map* map = nullptr;
  dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map));
  return path(map->l_name).lexically_normal();
}

void* load(const path& file) {
  void* handle = already_loaded(file);
  handle = handle != nullptr ? handle : dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    throw EngineError(cat("cannot load ", dlerror()));  // NOLINT(concurrency-mt-unsafe): per thread
  }
  return handle;
}

// Whether UCX should use the host's rdma-core, whose providers match the host's drivers.
bool host_rdma_core_serves() {
  if (dlsym(RTLD_DEFAULT, "ibv_get_device_list") != nullptr) {
    return true;  // global symbols would be bound in place of the bundled ones anyway
  }
  void* const verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  if (verbs == nullptr || dlsym(verbs, "ibv_is_fork_initialized") == nullptr) {
    return false;  // missing, or older than 35
  }
  if (std::error_code error; !std::filesystem::exists("/dev/infiniband", error)) {
    return true;  // there is no card
  }
  int cards = 0;
  if (void* list = reinterpret_cast<void* (*)(int*)>(dlsym(verbs, "ibv_get_device_list"))(&cards)) {
    reinterpret_cast<void (*)(void*)>(dlsym(verbs, "ibv_free_device_list"))(list);
  }
  return cards > 0;
}

// Once loaded, the bundled rdma-core takes the place of the host's; see cmake/bundle_rdma.py.
void choose_rdma_core(const path& bundled) {
  if (std::error_code error; !std::filesystem::exists(bundled, error) || host_rdma_core_serves()) {
    return;
  }
  load(bundled / "uccibverbs.so.1");
  for (const auto& file : std::filesystem::directory_iterator(bundled)) {
    load(file.path());  // a provider registers itself
  }
}

class Loader {
 public:
  explicit Loader(const std::vector<std::string>& paths) {
    if (paths.size() != 4) {
      throw EngineError("this build does not know where UCC is");
    }
    void* const preloaded = already_loaded(paths[0]);
    ucx_was_preloaded_ = preloaded != nullptr;
    const auto restore_handlers = keep_signal_handlers();
    if (!ucx_was_preloaded_) {
      choose_rdma_core(path(paths[0]).replace_filename("rdma-core"));
    }
    for (const path file : paths) {
      if (file == paths.back()) {
        check_ucx_version();  // else an old UCX shows up only as a missing symbol in UCC
      }
      // The parts of UCX must all come from one installation.
      const bool beside_preloaded = ucx_was_preloaded_ && file != paths.back();
      handles_.push_back(
          load(beside_preloaded ? path_of(preloaded).replace_filename(file.filename()) : file));
    }
  }

  Library bind() const {
    Library library;
#define UCC_SAFE_BIND(name) bind(library.name, #name);
    UCC_SAFE_FUNCTIONS(UCC_SAFE_BIND)
    UCC_SAFE_BIND(ucs_config_parse_config_file)
#undef UCC_SAFE_BIND
    library.host_hash = static_cast<std::uint64_t*>(dlsym(handles_.back(), "ucc_local_proc"));
    library.ucx_path = path_of(handles_[2]);
    library.ucc_path = path_of(handles_[3]);
    library.ucx_version = ucx_version_;

    PushLogHandler push_ucx = nullptr;
    PushLogHandler push_ucc = nullptr;
    bind(push_ucx, "ucs_log_push_handler");
    bind(push_ucc, "ucc_log_push_handler");
    // The last handler pushed runs first. UCC pushes its own when it starts, so start it before
    // ours are pushed.
    ucc_status_t (*start_ucc)() = nullptr;
    bind(start_ucc, "ucc_constructor");
    start_ucc();
    hook_workers(library);
    hook_logs(push_ucx, push_ucc, ucx_was_preloaded_);
    return library;
  }

 private:
  void check_ucx_version() {
    decltype(Library::ucp_get_version) get_version = nullptr;
    bind(get_version, "ucp_get_version");
    std::array<unsigned, 3> version{};
    get_version(version.data(), &version[1], &version[2]);
    ucx_version_ = cat(version[0], ".", version[1], ".", version[2]);
    if (version < kOldestUcx) {
      throw EngineError(cat("UCX ", ucx_version_, " at ", path_of(handles_.back()).string(),
                            ucx_was_preloaded_ ? ", which this process had loaded already," : "",
                            " is older than ", kOldestUcx[0], ".", kOldestUcx[1], ".",
                            kOldestUcx[2]));
    }
  }

  template <typename Function>
  void bind(Function& function, const char* name) const {
    for (void* handle : handles_) {
      function = reinterpret_cast<Function>(dlsym(handle, name));
      if (function != nullptr) {
        return;
      }
    }
    throw EngineError(cat("neither ", path_of(handles_.back()), " nor its UCX has ", name));
  }

  std::vector<void*> handles_;  // never closed: UCX's threads and hooks cannot be unloaded
  bool ucx_was_preloaded_ = false;
  std::string ucx_version_;
};

}  // namespace

void set_library_paths(std::vector<std::string> paths) {
  const std::scoped_lock lock(state().mutex);
  state().paths = std::move(paths);
}

const Library& library() {
  State& shared = state();
  const std::scoped_lock lock(shared.mutex);
  if (!shared.library) {
    shared.library = Loader(shared.paths).bind();
    shared.loaded_in = ForkGuard();
  }
  if (shared.loaded_in.forked()) {
    throw EngineError("this process was forked from one that had used UCC");
  }
  return *shared.library;
}

}  // namespace ucc_safe::ucc

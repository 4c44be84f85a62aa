#include "engines/ucc/worker_hooks.h"

#include "common/admission.h"
#include "common/error.h"
#include "common/import_hook.h"

namespace ucc_safe::ucc {
namespace {

thread_local WorkerScope* scope = nullptr;
Library ucp;  // set once, before the hooks

bool is_in(WorkerScope::Mode mode) { return scope != nullptr && scope->mode == mode; }

ucs_status_t read_config(const char* prefix, const char* file, ucp_config_t** config) {
  ucs_status_t status = ucp.ucp_config_read(prefix, file, config);
  for (const auto& [name, value] : is_in(WorkerScope::Mode::Record) ? scope->settings : Pairs()) {
    status =
        status == UCS_OK ? ucp.ucp_config_modify(*config, name.c_str(), value.c_str()) : status;
  }
  return status;
}

ucs_status_t create_worker(ucp_context_h context, const ucp_worker_params_t* params,
                           ucp_worker_h* worker) {
  if (!is_in(WorkerScope::Mode::Record)) {
    return ucp.ucp_worker_create(context, params, worker);
  }
  const GuardedScope guarded;
  const ucs_status_t status = ucp.ucp_worker_create(context, params, worker);
  if (status == UCS_OK) {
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

}  // namespace

void hook_workers(const Library& library) {
  ucp = library;
  constexpr const char* kPlugin = "libucc_tl_ucp";
  if (!redirect_import(kPlugin, "ucp_config_read", read_config) ||
      !redirect_import(kPlugin, "ucp_worker_create", create_worker) ||
      !redirect_import(kPlugin, "ucp_worker_destroy", destroy_worker) ||
      !redirect_import(kPlugin, "ucp_ep_close_nbx", close_endpoint)) {
    throw EngineError(library.ucc_path + " did not load its plugin for UCX, " + kPlugin);
  }
  hook_sockets({"libucs"});
}

WorkerScope::WorkerScope(Mode mode, std::vector<ucp_worker_h>& workers, Pairs settings)
    : mode(mode), workers(workers), settings(std::move(settings)) {
  scope = this;
}

WorkerScope::~WorkerScope() { scope = nullptr; }

}  // namespace ucc_safe::ucc

// Loads UCC and UCX at run time, so that ucc_safe also works without them.
#pragma once

#include <ucc/api/ucc.h>
#include <ucp/api/ucp.h>

#include <string>
#include <vector>

namespace ucc_safe::ucc {

// clang-format off
#define UCC_SAFE_FUNCTIONS(X) \
  X(ucc_get_version_string) X(ucc_status_string) X(ucc_lib_config_read) \
  X(ucc_lib_config_release) X(ucc_init_version) X(ucc_context_config_read) \
  X(ucc_context_config_modify) X(ucc_context_config_release) X(ucc_context_create) \
  X(ucc_context_progress) X(ucc_context_destroy) X(ucc_team_create_post) \
  X(ucc_team_create_test) X(ucc_team_destroy) X(ucc_collective_init) \
  X(ucc_collective_post) X(ucc_collective_finalize) X(ucs_status_string) \
  X(ucp_get_version) X(ucp_config_read) X(ucp_config_release) \
  X(ucp_init_version) X(ucp_cleanup) X(ucp_context_print_info) \
  X(ucp_worker_create) X(ucp_worker_destroy) X(ucp_worker_query) \
  X(ucp_worker_release_address) X(ucp_worker_progress) X(ucp_ep_create) \
  X(ucp_ep_close_nbx) X(ucp_tag_send_nbx) X(ucp_tag_probe_nb) \
  X(ucp_tag_msg_recv_nbx) X(ucp_request_check_status) X(ucp_request_free) X(ucp_config_modify)
// clang-format on

struct Library {
  // NOLINTNEXTLINE(bugprone-macro-parentheses)
#define UCC_SAFE_DECLARE(name) decltype(&::name) name = nullptr;
  UCC_SAFE_FUNCTIONS(UCC_SAFE_DECLARE)
#undef UCC_SAFE_DECLARE
  void (*ucs_config_parse_config_file)(const char* folder, const char* name,
                                       int override) = nullptr;

  // The first field of UCC's `ucc_local_proc`, or null. It is not part of UCC's public API.
  std::uint64_t* host_hash = nullptr;

  std::string ucc_path;
  std::string ucx_path;
  std::string ucx_version;
};

// The paths of libucs, libuct, libucp and libucc, in that order.
void set_library_paths(std::vector<std::string> paths);

// Loads the libraries on first use, or throws EngineError. If the process has already loaded a UCX,
// that one is used. Thread-safe.
const Library& library();

}  // namespace ucc_safe::ucc

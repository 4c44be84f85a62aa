// Our settings for UCC and UCX. They are applied without changing the environment.
#pragma once

#include <memory>

#include "bootstrap/host.h"
#include "engines/ucc/library.h"
#include "engines/ucc/log_hook.h"

namespace ucc_safe::ucc {

enum class Devices : std::uint8_t {
  All,          // the user's list, or else the probed interface and every RDMA port
  AllAndSharp,  // also InfiniBand switches, which then add UCC's own sums
  ProbedTcp,    // TCP on the interface that probing chose
};

using Pairs = std::vector<std::pair<std::string, std::string>>;  // names and values of settings

// The value of NET_DEVICES.
std::string device_list(Devices devices, const Interface& interface);

// One set of settings, registered with UCX under its own prefix. Never destroyed.
struct Config {
  std::string devices;
  std::vector<std::string> transports;  // that UCX opens on those, such as "tcp/eth0"
  bool has_rdma = false;
  ucc_lib_h lib = nullptr;
  std::string worker_prefix;  // for ucp_config_read: the same settings, without shared memory
};

// Throws EngineError. Thread-safe.
const Config& config_for(Devices devices, const Interface& interface);

// What a UCC context changes in UCX's settings. `is_local` if it moves only host memory, and the
// job is on one host.
Pairs context_settings(const Config& config, bool is_local);

// Throws EngineError unless the status is UCS_OK.
void check_ucx(ucs_status_t status, const char* doing, const Log& log);

using UcxContext = std::unique_ptr<ucp_context, decltype(Library::ucp_cleanup)>;
UcxContext open_ucx(const Config& config);  // throws EngineError

// UCX reads its TCP settings without a prefix, whenever a worker is created. So ours apply only
// while a TcpTuning exists. Afterwards UCX's defaults are restored for its other users.
class TcpTuning {
 public:
  explicit TcpTuning(const Interface& interface);
  TcpTuning(const TcpTuning&) = delete;
  TcpTuning& operator=(const TcpTuning&) = delete;
  ~TcpTuning();
};

// The environment variables that select UCC's layers and algorithms or size UCX's buffers. They
// must be equal on all ranks.
std::string algorithm_settings();

}  // namespace ucc_safe::ucc

// Our settings for UCC and UCX, which never touch the environment.
#pragma once

#include "bootstrap/host.h"
#include "engines/ucc/library.h"

namespace ucc_safe::ucc {

enum class Devices : std::uint8_t {
  All,     // those that the user names, or else the proven interface and every RDMA card
  Proven,  // TCP on the interface that probing chose
};

// The value of NET_DEVICES.
std::string device_list(Devices devices, const Interface& interface);

// One set of settings, registered with UCX under a prefix of its own. It lives for ever.
struct Config {
  std::string devices;
  bool has_rdma = false;
  ucc_lib_h lib = nullptr;
  std::string worker_prefix;  // for ucp_config_read: the same, without shared memory
};

// Throws EngineError. Any thread may call.
const Config& config_for(Devices devices, const Interface& interface);

// UCX reads the settings of its TCP transport under no prefix, whenever a worker is made. So ours
// are in force only while one of these lives, and then UCX's defaults return for its other users.
class TcpTuning {
 public:
  explicit TcpTuning(const Interface& interface);
  TcpTuning(const TcpTuning&) = delete;
  TcpTuning& operator=(const TcpTuning&) = delete;
  ~TcpTuning();
};

// The user's variables that pick UCC's layers and algorithms or size UCX's buffers, which must be
// equal on all members.
std::string algorithm_settings();

// The user's UCX_TLS, less the `forbidden` transports.
std::string restrict_transports(const std::string& wanted,
                                const std::vector<std::string>& forbidden);

}  // namespace ucc_safe::ucc

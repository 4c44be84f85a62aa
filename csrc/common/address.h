// IP addresses and non-blocking TCP sockets.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>

#include "common/process.h"

namespace ucc_safe {

struct Endpoint {
  std::string address;  // numeric, IPv4 or IPv6
  std::uint16_t port = 0;
  void fields(auto& io) { io(address, port); }
};

inline bool is_ipv6(const std::string& address) { return address.find(':') != std::string::npos; }

std::string address_text(const sockaddr& address);

// Starts a non-blocking connect. On immediate failure, returns an empty UniqueFd and sets errno.
UniqueFd dial(const Endpoint& endpoint);

// Listens on a free port on all interfaces, since we do not yet know which one peers can reach.
class Listener {
 public:
  Listener();
  std::uint16_t port() const { return port_; }
  int fd() const { return socket_.get(); }
  UniqueFd accept() const;  // empty if no connection is pending

 private:
  UniqueFd socket_;
  std::uint16_t port_ = 0;
};

}  // namespace ucc_safe

// IP addresses and non-blocking TCP sockets.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>

#include "common/process.h"

namespace ucc_safe {

inline constexpr const char* kLoopback = "127.0.0.1";

struct Endpoint {
  std::string address;  // numeric, IPv4 or IPv6
  std::uint16_t port = 0;
  void fields(auto& io) { io(address, port); }
};

inline bool is_ipv6(const std::string& address) { return address.find(':') != std::string::npos; }

std::string address_text(const sockaddr& address);

std::uint16_t local_port(int socket);  // 0 unless it is a bound IP socket

// Starts a non-blocking connect. On immediate failure, returns an empty UniqueFd and sets errno.
UniqueFd dial(const Endpoint& endpoint);

// Listens on a free port, and accepts only admitted hosts.
class Listener {
 public:
  explicit Listener(const std::string& address = kLoopback);  // "" for all addresses
  std::uint16_t port() const { return local_port(fd()); }
  int fd() const { return socket_.get(); }
  UniqueFd accept() const;  // empty if no connection is pending

 private:
  UniqueFd socket_;
};

}  // namespace ucc_safe

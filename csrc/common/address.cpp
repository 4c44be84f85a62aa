#include "common/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <array>
#include <cerrno>

#include "common/error.h"

namespace ucc_safe {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

UniqueFd open_socket(int family) {
  return UniqueFd([family] { return socket(family, SOCK_STREAM | kSocketFlags, 0); });
}

void set_option(const UniqueFd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// Probes keep firewalls from forgetting a connection that carries no data.
void configure(const UniqueFd& socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 60);
}

}  // namespace

std::string address_text(const sockaddr& address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(&address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

UniqueFd dial(const Endpoint& endpoint) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const std::string port = std::to_string(endpoint.port);
  if (getaddrinfo(endpoint.address.c_str(), port.c_str(), &hints, &found) != 0) {
    errno = EINVAL;
    return {};
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  UniqueFd socket = open_socket(found->ai_family);
  if (!socket) {
    return {};
  }
  configure(socket);
  if (connect(socket.get(), found->ai_addr, found->ai_addrlen) != 0 && errno != EINPROGRESS) {
    return {};
  }
  return socket;
}

Listener::Listener() : socket_(open_socket(AF_INET6)) {
  // Zeros mean any address and any port. The port has the same offset in IPv4 and IPv6.
  sockaddr_in6 address{};
  address.sin6_family = socket_ ? AF_INET6 : AF_INET;
  if (socket_) {
    set_option(socket_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  } else {
    socket_ = open_socket(AF_INET);
  }
  check_system(socket_.get(), "socket");
  configure(socket_);  // accepted sockets inherit it
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  check_system(bind(fd(), generic, size), "bind");
  check_system(listen(fd(), SOMAXCONN), "listen");
  check_system(getsockname(fd(), generic, &size), "getsockname");
  port_ = ntohs(address.sin6_port);
}

UniqueFd Listener::accept() const {
  return UniqueFd([this] { return accept4(fd(), nullptr, nullptr, kSocketFlags); });
}

}  // namespace ucc_safe

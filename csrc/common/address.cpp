#include "common/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <array>
#include <cerrno>

#include "common/admission.h"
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

// Null, with errno set, unless the address is numeric.
std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> parse_endpoint(const Endpoint& endpoint) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(endpoint.address.c_str(), std::to_string(endpoint.port).c_str(), &hints,
                  &found) != 0) {
    errno = EINVAL;
  }
  return {found, freeaddrinfo};
}

}  // namespace

std::uint16_t local_port(int socket) {
  sockaddr_in6 address{};  // the port has the same offset in IPv4
  socklen_t size = sizeof address;
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  const bool is_ip = address.sin6_family == AF_INET || address.sin6_family == AF_INET6;
  return is_ip ? ntohs(address.sin6_port) : 0;
}

std::string address_text(const sockaddr& address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(&address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

UniqueFd dial(const Endpoint& endpoint) {
  const auto found = parse_endpoint(endpoint);
  UniqueFd socket = found ? open_socket(found->ai_family) : UniqueFd();
  if (!socket) {
    return {};
  }
  configure(socket);
  if (connect(socket.get(), found->ai_addr, found->ai_addrlen) != 0 && errno != EINPROGRESS) {
    return {};
  }
  return socket;
}

Listener::Listener(const std::string& address) {
  const char* all = open_socket(AF_INET6) ? "::" : "0.0.0.0";
  const auto found = parse_endpoint({address.empty() ? all : address, 0});
  socket_ = found ? open_socket(found->ai_family) : UniqueFd();
  check_system(fd(), "socket");
  set_option(socket_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  set_option(socket_, IPPROTO_IP, IP_FREEBIND, 1);  // a job on several hosts needs no loopback
  configure(socket_);                               // accepted sockets inherit it
  guard_listener(fd());
  check_system(bind(fd(), found->ai_addr, found->ai_addrlen), "bind");
  check_system(listen(fd(), SOMAXCONN), "listen");
}

UniqueFd Listener::accept() const {
  return UniqueFd([this] { return accept_admitted(fd(), nullptr, nullptr, kSocketFlags); });
}

}  // namespace ucc_safe

// Keeps hosts that are not of this process's jobs out of its TCP ports. Thread-safe.
//
// A guarded listener resets their connections as it accepts them, before a byte is read. That takes
// accept_admitted(), which hook_sockets() makes a library use.
#pragma once

#include <sys/socket.h>

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ucc_safe {

struct Subnet {
  // Reads an address, or address/bits.
  static std::optional<Subnet> parse(const std::string& text);

  std::array<std::uint8_t, 16> prefix{};  // IPv4 is mapped to IPv6
  int bits = 0;

  auto operator<=>(const Subnet&) const = default;
};

// Admits these beside loopback, for the life of the process. Call it when a job's hosts are known.
void admit(const std::vector<Subnet>& subnets);

void guard_listener(int listener);
// Opens the store that a job starts from to all hosts; without `listener`, that of an earlier job.
// If it `is_guarded_later`, the next admit() guards it, and ends strangers' connections to it.
void open_store(std::uint16_t port, std::optional<int> listener, bool is_guarded_later);

// As accept4().
int accept_admitted(int listener, sockaddr* address, socklen_t* size, int flags);

// Redirects listen() and accept() in the loaded libraries whose file names start with one of
// `libraries`. That affects only guarded listeners. Throws if none imports those functions.
void hook_sockets(const std::vector<std::string>& libraries);
// TCPStore's and Gloo's. Some builds of torch link to libuv and Gloo dynamically.
inline void hook_torch_sockets() { hook_sockets({"libtorch_cpu", "libuv", "libgloo"}); }

// Guards the listeners that hooked libraries open on this thread, for one scope.
class GuardedScope {
 public:
  GuardedScope();
  GuardedScope(const GuardedScope&) = delete;
  GuardedScope& operator=(const GuardedScope&) = delete;
  ~GuardedScope();
};

}  // namespace ucc_safe

#include "common/admission.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>

#include "common/address.h"
#include "common/import_hook.h"
#include "common/log.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr int kAllBits = 128;
constexpr int kMappedBits = 96;
constexpr std::size_t kStrangersNamed = 8;
constexpr Subnet kNobody{{}, kAllBits};

struct Admissions {
  std::mutex mutex;
  std::set<Subnet> subnets{Subnet::parse("127.0.0.0/8").value_or(kNobody),
                           Subnet::parse("::1").value_or(kNobody)};
  std::set<ino_t> guarded;  // unlike descriptors, the inodes of sockets are not soon reused
  std::map<std::uint16_t, ino_t> stores;  // by port
  std::set<std::uint16_t> guarded_later;
  std::set<std::string> strangers;
  std::set<std::string> hooked;
};

thread_local int scopes = 0;

Subnet shortened(Subnet subnet, int bits) {
  subnet.bits = bits;
  for (std::uint8_t& byte : subnet.prefix) {
    byte &= static_cast<std::uint8_t>(0xff00 >> std::clamp(bits, 0, 8));
    bits -= 8;
  }
  return subnet;
}

ino_t inode_of(int fd) {
  struct stat status{};
  return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

// Needs the mutex.
bool is_from_stranger(Admissions& admissions, int connection) {
  sockaddr_storage peer{};
  socklen_t size = sizeof peer;
  if (getpeername(connection, reinterpret_cast<sockaddr*>(&peer), &size) != 0) {
    return true;  // it was reset, but its data may still be readable
  }
  std::string text = address_text(reinterpret_cast<sockaddr&>(peer));
  text.erase(0, text.starts_with("::ffff:") ? std::strlen("::ffff:") : 0);
  const auto address = Subnet::parse(text);
  for (int bits = kAllBits; address && bits >= 0; --bits) {
    if (admissions.subnets.contains(shortened(*address, bits))) {
      return false;
    }
  }
  if (admissions.strangers.size() < kStrangersNamed && admissions.strangers.insert(text).second) {
    log(Level::Warning, cat("refused a connection from ", text,
                            ", which is no host of this job. If it is one behind NAT, add it to "
                            "UCC_SAFE_ADMIT"));
  }
  return true;
}

void end_strangers_connections(Admissions& admissions) {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    if (!admissions.guarded_later.contains(local_port(fd))) {
      continue;
    }
    // Another thread may close it at any time. UniqueFd would take its lock after ours.
    const int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    int listens = 1;
    socklen_t size = sizeof listens;
    getsockopt(copy, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
    if (listens == 0 && admissions.guarded_later.contains(local_port(copy)) &&
        is_from_stranger(admissions, copy)) {
      shutdown(copy, SHUT_RDWR);
    }
    close(copy);
  }
}

int listen_hook(int listener, int backlog) {
  if (scopes > 0) {
    guard_listener(listener);
  }
  return listen(listener, backlog);
}

int accept_hook(int listener, sockaddr* address, socklen_t* size) {
  return accept_admitted(listener, address, size, 0);
}

}  // namespace

std::optional<Subnet> Subnet::parse(const std::string& text) {
  const std::size_t slash = text.find('/');
  const std::string address = text.substr(0, slash);
  const bool is_mapped = !is_ipv6(address);
  const int most = is_mapped ? kAllBits - kMappedBits : kAllBits;
  const std::string length = slash == std::string::npos ? cat(most) : text.substr(slash + 1);
  Subnet subnet;
  const auto [stop, error] = std::from_chars(length.data(), &length[length.size()], subnet.bits);
  if (error != std::errc() || *stop != '\0' || subnet.bits < 0 || subnet.bits > most ||
      inet_pton(AF_INET6, cat(is_mapped ? "::ffff:" : "", address).c_str(), &subnet.prefix) != 1) {
    return std::nullopt;
  }
  return shortened(subnet, subnet.bits + kAllBits - most);
}

void admit(const std::vector<Subnet>& subnets) {
  auto& admissions = per_process<Admissions>();
  const std::scoped_lock lock(admissions.mutex);
  admissions.subnets.insert(subnets.begin(), subnets.end());
  if (!admissions.guarded_later.empty()) {
    for (const std::uint16_t port : admissions.guarded_later) {
      admissions.guarded.insert(admissions.stores[port]);
    }
    end_strangers_connections(admissions);
    admissions.guarded_later.clear();
  }
}

void guard_listener(int listener) {
  auto& admissions = per_process<Admissions>();
  const std::scoped_lock lock(admissions.mutex);
  admissions.guarded.insert(inode_of(listener));
}

void open_store(std::uint16_t port, std::optional<int> listener, bool is_guarded_later) {
  auto& admissions = per_process<Admissions>();
  const std::scoped_lock lock(admissions.mutex);
  if (listener) {
    admissions.stores[port] = inode_of(*listener);
  }
  if (const auto store = admissions.stores.find(port); store != admissions.stores.end()) {
    admissions.guarded.erase(store->second);
    is_guarded_later ? void(admissions.guarded_later.insert(port))
                     : void(admissions.guarded_later.erase(port));
  }
}

int accept_admitted(int listener, sockaddr* address, socklen_t* size, int flags) {
  auto& admissions = per_process<Admissions>();
  while (true) {
    const int connection = accept4(listener, address, size, flags);
    if (connection < 0) {
      return connection;
    }
    const std::scoped_lock lock(admissions.mutex);
    if (!admissions.guarded.contains(inode_of(listener)) ||
        !is_from_stranger(admissions, connection)) {
      return connection;
    }
    const linger reset{1, 0};
    setsockopt(connection, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    close(connection);
  }
}

void hook_sockets(const std::vector<std::string>& libraries) {
  auto& admissions = per_process<Admissions>();
  const std::scoped_lock lock(admissions.mutex);
  if (admissions.hooked.contains(libraries[0])) {
    return;
  }
  bool accepts = false;
  bool listens = false;
  for (const std::string& library : libraries) {
    accepts |= redirect_import(library, "accept", accept_hook);
    accepts |= redirect_import(library, "accept4", accept_admitted);
    listens |= redirect_import(library, "listen", listen_hook);
  }
  if (!accepts || !listens) {
    throw std::runtime_error(cat("cannot close the ports of ", libraries[0], " to other hosts"));
  }
  admissions.hooked.insert(libraries[0]);
}

GuardedScope::GuardedScope() { ++scopes; }

GuardedScope::~GuardedScope() { --scopes; }

}  // namespace ucc_safe

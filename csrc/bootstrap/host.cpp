#include "bootstrap/host.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/stat.h>

#include <fstream>

#include "common/address.h"
#include "common/codec.h"
#include "common/error.h"
#include "common/hash.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kMaxInterfaces = 64;

template <typename Value>
Value read_value(const std::string& path) {
  Value value{};
  std::ifstream(path) >> value;
  return value;
}

std::uint64_t inode(const char* path) {
  struct stat status{};
  return stat(path, &status) == 0 ? status.st_ino : 0;
}

template <typename Address, typename Bits>
std::string subnet_of(const ifaddrs& entry, Bits Address::* bits) {
  Address address = *reinterpret_cast<const Address*>(entry.ifa_addr);
  const Bytes masked = std::as_writable_bytes(std::span(&(address.*bits), 1));
  const ConstBytes mask = bytes_of(reinterpret_cast<const Address*>(entry.ifa_netmask)->*bits);
  std::ranges::transform(masked, mask, masked.begin(), std::bit_and());
  return address_text(reinterpret_cast<const sockaddr&>(address));
}

bool usable(const ifaddrs& entry) {
  constexpr unsigned kWorking = IFF_UP | IFF_RUNNING;
  if (entry.ifa_addr == nullptr || entry.ifa_netmask == nullptr ||
      (entry.ifa_flags & kWorking) != kWorking) {
    return false;
  }
  if (entry.ifa_addr->sa_family == AF_INET6) {
    // A link-local address is unusable without a scope id, which differs between hosts.
    return !IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<sockaddr_in6*>(entry.ifa_addr)->sin6_addr);
  }
  return entry.ifa_addr->sa_family == AF_INET;
}

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  check_system(getifaddrs(&first), "getifaddrs");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (usable(*entry) && interfaces.size() < kMaxInterfaces) {
      const std::string_view label = entry->ifa_name;  // "eth0:1" is an alias of eth0
      const std::string name(label.substr(0, label.find(':')));
      interfaces.push_back({
          name,
          address_text(*entry->ifa_addr),
          entry->ifa_addr->sa_family == AF_INET ? subnet_of(*entry, &sockaddr_in::sin_addr)
                                                : subnet_of(*entry, &sockaddr_in6::sin6_addr),
          static_cast<std::uint32_t>(
              std::max(read_value<int>(cat("/sys/class/net/", name, "/speed")), 0)),
          (entry->ifa_flags & IFF_LOOPBACK) != 0,
      });
    }
  }
  return interfaces;
}

}  // namespace

Host this_host() {
  Host host{host_name(), 0, mix(inode("/proc/self/ns/pid"), inode("/proc/self/ns/user")),
            list_interfaces()};
  // Machines cloned while running share a boot id, so include the addresses.
  Encoder identity;
  identity(read_value<std::string>("/proc/sys/kernel/random/boot_id"), inode("/proc/self/ns/net"));
  for (const Interface& interface : host.interfaces) {
    identity(interface.address);
  }
  host.id = checksum(identity.take());
  return host;
}

}  // namespace ucc_safe

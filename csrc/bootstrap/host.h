// Identifies this host and lists its network interfaces, for other ranks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ucc_safe {

struct Interface {
  std::string name;
  std::string address;
  std::string subnet;      // the address with its host part cleared
  std::uint32_t mbps = 0;  // 0 if unknown
  bool loopback = false;

  void fields(auto& io) { io(name, address, subnet, mbps, loopback); }
};

struct Host {
  std::string name;
  // Equal for processes that share a network stack, and so a loopback. Host names are not reliable
  // for this.
  std::uint64_t id = 0;
  // Within one `id`, equal for processes that can see each other under /proc.
  std::uint64_t process_namespace = 0;
  std::vector<Interface> interfaces;  // up and running; one entry for each address

  void fields(auto& io) { io(name, id, process_namespace, interfaces); }
};

Host this_host();

}  // namespace ucc_safe

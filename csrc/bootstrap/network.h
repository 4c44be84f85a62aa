// Chooses the interface on which a job's hosts reach each other.
#pragma once

#include "bootstrap/host.h"
#include "bootstrap/rendezvous.h"
#include "membership/link.h"

namespace ucc_safe {

// The process behind a job rank.
struct ProcessInfo {
  Host host;
  int pid = 0;
  std::uint16_t port = 0;       // on loopback
  std::string named_interface;  // UCC_SAFE_INTERFACE

  void fields(auto& io) { io(host, pid, port, named_interface); }
};

// What the failure detector runs on. The lists have one entry per job rank, and are the same on
// all.
struct Network {
  Listener listener;
  Key token;
  std::vector<Interface> interfaces;
  std::vector<Endpoint> endpoints;
};

bool is_on_several_hosts(const std::vector<ProcessInfo>& members);

// A single host uses loopback, with the `listener` and `token` from the handshake. Otherwise the
// first rank on each host probes O(log hosts) others, and each host gets the best of its addresses
// that all its probers reached. Throws a BootstrapError if there is none.
Network choose_network(Rendezvous& rendezvous, const std::vector<ProcessInfo>& members,
                       Listener listener, Key token);

}  // namespace ucc_safe

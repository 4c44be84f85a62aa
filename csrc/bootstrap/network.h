// The choice of the interface on which a job's hosts reach each other.
#pragma once

#include "bootstrap/host.h"
#include "bootstrap/rendezvous.h"
#include "membership/link.h"

namespace ucc_safe {

struct Member {
  Host host;
  int pid = 0;
  std::uint16_t port = 0;       // of its monitor
  std::string named_interface;  // UCC_SAFE_INTERFACE

  void fields(auto& io) { io(host, pid, port, named_interface); }
};

// One interface for each member, the same list on all of them. A single host uses loopback.
// Otherwise the first member of each host probes O(log hosts) others, and each host gets the best
// of its addresses that all its probers reached. Throws a BootstrapError if there is none.
std::vector<Interface> choose_network(Rendezvous& rendezvous, const Credentials& credentials,
                                      const std::vector<Member>& members);

}  // namespace ucc_safe

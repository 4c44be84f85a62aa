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
  std::uint16_t port = 0;       // of its failure detector
  std::string named_interface;  // UCC_SAFE_INTERFACE

  void fields(auto& io) { io(host, pid, port, named_interface); }
};

// Returns one interface per job rank; all ranks get the same list. A single host uses loopback.
// Otherwise the first rank on each host probes O(log hosts) others, and each host gets the best of
// its addresses that all its probers reached. Throws a BootstrapError if there is none.
std::vector<Interface> choose_network(Rendezvous& rendezvous, const Credentials& credentials,
                                      const std::vector<ProcessInfo>& members);

}  // namespace ucc_safe

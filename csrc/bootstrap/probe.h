// Finds out which addresses really lead to a member of the job.
#pragma once

#include <vector>

#include "common/error.h"
#include "membership/link.h"

namespace ucc_safe {

struct Probe {
  int member = 0;
  std::uint32_t interface = 0;  // among those of that member's host
  Endpoint endpoint;
  bool reached = false;
  std::string trouble;  // if not

  void fields(auto& io) { io(member, interface, endpoint, reached, trouble); }
};

// Tries all at once, each with the monitor's handshake. Once every member has answered somewhere,
// slower addresses get only a moment more.
void run_probes(const Credentials& credentials, std::vector<Probe>& probes, Seconds limit,
                const CancelCheck& cancel_check);

}  // namespace ucc_safe

// Tests which addresses really reach a rank of this job.
#pragma once

#include <vector>

#include "common/error.h"
#include "membership/link.h"

namespace ucc_safe {

struct Probe {
  int job_rank = 0;
  std::uint32_t interface = 0;  // index into the interfaces of that rank's host
  Endpoint endpoint;
  bool reached = false;
  std::string error;  // set if not reached

  void fields(auto& io) { io(job_rank, interface, endpoint, reached, error); }
};

// Runs all probes concurrently, using Link's handshake. Once every rank has answered on some
// address, the remaining addresses get only a short grace period.
void run_probes(const Credentials& credentials, std::vector<Probe>& probes, Seconds limit,
                const CancelCheck& cancel_check);

}  // namespace ucc_safe

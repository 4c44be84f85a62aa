// Lets us end a UCC context without its peers.
#pragma once

#include "engines/ucc/library.h"

namespace ucc_safe::ucc {

// ucc_context_destroy() flushes every connection, without a deadline. It spins for ever on a frozen
// peer, and after a failure its polling would write to the tensors of abandoned calls. Destroying
// the context's UCP worker does neither, but UCC hides that worker. So three of UCP's functions are
// redirected in UCC's own plugin. They change nothing unless the thread has a WorkerScope.
void hook_workers(const Library& library);

class WorkerScope {
 public:
  enum class Mode : std::uint8_t {
    Record,     // `workers` gets those that UCC creates
    Destroyed,  // we have destroyed the workers, so UCC must not touch them or their connections
  };

  WorkerScope(Mode mode, std::vector<ucp_worker_h>& workers);
  WorkerScope(const WorkerScope&) = delete;
  WorkerScope& operator=(const WorkerScope&) = delete;
  ~WorkerScope();

  const Mode mode;
  std::vector<ucp_worker_h>& workers;
};

}  // namespace ucc_safe::ucc

// Reaches the UCP worker that UCC hides inside a context.
#pragma once

#include "engines/ucc/config.h"
#include "engines/ucc/library.h"

namespace ucc_safe::ucc {

// ucc_context_destroy() flushes every connection, without a deadline. It spins for ever on a frozen
// peer, and after a failure its polling would write to the tensors of abandoned calls. Destroying
// the context's UCP worker does neither. UCC also aborts on a list of devices over 512 bytes, and
// its ports admit anyone. So some of UCP's functions are redirected in UCC's own plugin. They
// change nothing unless the thread has a WorkerScope. Throws EngineError.
void hook_workers(const Library& library);

class WorkerScope {
 public:
  enum class Mode : std::uint8_t {
    Record,     // `workers` gets those that UCC creates, with `settings` and guarded ports
    Destroyed,  // we have destroyed the workers, so UCC must not touch them or their connections
  };

  WorkerScope(Mode mode, std::vector<ucp_worker_h>& workers, Pairs settings = {});
  WorkerScope(const WorkerScope&) = delete;
  WorkerScope& operator=(const WorkerScope&) = delete;
  ~WorkerScope();

  const Mode mode;
  std::vector<ucp_worker_h>& workers;
  const Pairs settings;
};

}  // namespace ucc_safe::ucc

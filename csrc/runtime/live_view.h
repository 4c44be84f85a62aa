// The Unix socket from which `ucc-safe top` reads the state of the whole job.
#pragma once

#include "bootstrap/job.h"
#include "runtime/rank_status.h"

namespace ucc_safe {

// The socket has an abstract name, so it ends with the process. Nothing is ever read from it. Used
// by one thread.
class LiveView {
 public:
  LiveView();  // if there is no descriptor to spare, nobody can connect

  // The clients that are waiting. Those of another user are turned away.
  std::vector<UniqueFd> accept() const;
  // Sends lines of JSON: one about the job, and one for each rank. `slow` has job ranks.
  static void send(const std::vector<UniqueFd>& clients, const Job& job, const Statuses& statuses,
                   const std::vector<int>& slow);

 private:
  UniqueFd socket_;
};

}  // namespace ucc_safe

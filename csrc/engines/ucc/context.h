// A UCC context and team. Each group has its own, so that a failure affects only that group.
#pragma once

#include "bootstrap/vote.h"
#include "common/task.h"
#include "engines/ucc/config.h"
#include "engines/ucc/log_hook.h"

namespace ucc_safe::ucc {

// Used by one thread at a time. UCC cannot cancel a call, so after a failure the context is
// never polled again. Only release() frees it; the destructor does not.
class Context {
 public:
  // All ranks construct it together. Throws EngineError or Declined.
  Context(const Config& config, Vote& vote, bool is_local);  // as for context_settings()
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // Runs UCC collectives side by side. Checks their status, the return values and the log, since
  // any one of them can miss an error. What `calls` point to must not change until the task ends.
  Task run(std::span<ucc_coll_args_t> calls);
  Task run(ucc_coll_args_t& call) { return run({&call, 1}); }
  bool is_idle() const { return running_ == 0; }

  const Log& log() const { return log_; }
  void poll_ignoring_errors();
  void release();  // needs nothing from the peers, and touches no buffer of a call

 private:
  struct OutOfBand;

  void create_context(const Config& config);
  void create_team(const GroupInfo& group_info);
  bool has_finished(std::vector<ucc_coll_req_h>& requests);
  void check(ucc_status_t status, const char* doing) const;

  const Library& api_ = library();
  std::unique_ptr<OutOfBand> out_of_band_;
  Log log_;
  ucc_context_h context_ = nullptr;
  ucc_team_h team_ = nullptr;
  std::vector<ucp_worker_h> workers_;
  int running_ = 0;
};

}  // namespace ucc_safe::ucc

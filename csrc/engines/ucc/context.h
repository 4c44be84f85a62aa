// A UCC context and its team, for one group alone, so that a failed group can be abandoned alone.
#pragma once

#include "bootstrap/vote.h"
#include "common/task.h"
#include "engines/ucc/config.h"
#include "engines/ucc/log_hook.h"

namespace ucc_safe::ucc {

// For one thread at a time. UCC can neither cancel nor force-close, so after any failure the
// context is never polled again, and only release() frees it.
class Context {
 public:
  // All members construct it together. Throws EngineError or Declined.
  Context(const Config& config, Vote& vote);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // Trusts neither UCC's status nor its return values alone. `args`, and all that it points to,
  // must stay as they are until the task ends.
  Task run(ucc_coll_args_t& args);

  const Log& log() const { return log_; }
  void poll_quietly();
  void release();  // blocks until the peers poll

 private:
  struct OutOfBand;

  void create_context(const Config& config);
  void create_team(const GroupInfo& group_info);
  void check(ucc_status_t status, const char* doing) const;

  const Library& api_ = library();
  std::unique_ptr<OutOfBand> out_of_band_;
  Log log_;
  ucc_context_h context_ = nullptr;
  ucc_team_h team_ = nullptr;
};

}  // namespace ucc_safe::ucc

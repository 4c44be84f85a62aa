// What every collective passes through: check, algorithm, commit.
#pragma once

#include "collectives/op.h"
#include "collectives/workspace.h"
#include "common/call.h"

namespace ucc_safe {

// The check compares the ranks' fingerprints in the algorithm's first round, before any output is
// written. The commit completes only if all ranks received correct data. Used by one thread at a
// time.
class Guard {
 public:
  Guard(const GroupInfo& group_info, const Topology& topology, bool checks);

  // The Ops that follow belong to this call.
  void begin_call(Call& call);
  bool was_hierarchical() const { return workspace_.was_hierarchical; }

  // These throw Error on a mismatch.
  Task run(const Op& op) { return guarded(op, true); }
  // The check alone. It reads only the sizes of the Op's buffers.
  Task compare(const Op& op) { return guarded(op, false); }

 private:
  Task guarded(const Op& op, bool moves_data);
  void prepare_header(const Op& op);

  const GroupInfo& group_info_;
  const bool checks_;
  Workspace workspace_;
  Rounds& rounds_ = workspace_.rounds;
  CallHeader& header_ = workspace_.header;
  Call* call_ = nullptr;
};

}  // namespace ucc_safe

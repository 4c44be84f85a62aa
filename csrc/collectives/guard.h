// What every collective passes through: check, algorithm, commit.
#pragma once

#include "collectives/network.h"
#include "collectives/op.h"
#include "collectives/workspace.h"
#include "common/call.h"

namespace ucc_safe {

// The check compares the ranks' fingerprints before any output is written. The commit completes
// only if all ranks received correct data. Used by one thread at a time.
class Guard {
 public:
  Guard(const GroupInfo& group_info, const Topology& topology, bool checks);

  // The Ops that follow belong to this call.
  void begin_call(Call& call) { call_ = &call; }
  bool was_hierarchical() const { return is_hierarchical_; }

  // These throw Error on a mismatch.
  Task run(const Op& op) { return guarded(op, true); }
  // The check alone. It reads only the sizes of the Op's buffers.
  Task compare(const Op& op) { return guarded(op, false); }

  // For an Op that all ranks are known to agree on.
  Task run_unchecked(const Op& op);

 private:
  Task guarded(const Op& op, bool moves_data);
  Task start(const Op& op, bool moves_data);
  void prepare_header(const Op& op, bool compares);

  const GroupInfo& group_info_;
  const bool checks_;
  const bool is_hierarchical_;
  // A group has one of these.
  std::unique_ptr<Workspace> node_;
  std::unique_ptr<Network> network_;
  CallHeader& header_ = node_ ? node_->header : network_->header;
  Reducer& reducer_ = node_ ? node_->reducer : network_->reducer;
  Call* call_ = nullptr;
};

}  // namespace ucc_safe

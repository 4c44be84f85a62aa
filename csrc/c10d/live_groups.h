// The registry of this process's groups, for interrupts and exit. Thread-safe.
#pragma once

#include "runtime/group_builder.h"

namespace ucc_safe {

// Builds a group and registers it. Call without the GIL.
std::shared_ptr<Group> open_group(GroupOptions group_options);

// Tells the other ranks of every job why this process is exiting.
void publish_exit_reason(const std::string& reason);

// Before a shrink: fails all groups of `job` with the loss that prompted it.
void fail_groups(const std::shared_ptr<Job>& job);

// The earliest loss of a peer in the default group, while that exists.
std::optional<Failure> first_known_loss();

bool any_group_is_busy();
void interrupt_busy_groups();

// At exit: closes the groups that are left, and stops our threads from using the interpreter. If
// this rank is failing, `remark` says why, and nothing is waited for long.
void close_all_groups(const std::string& remark);

}  // namespace ucc_safe

// The groups of this process that may still need closing. Any thread may call.
#pragma once

#include "runtime/group_builder.h"

namespace ucc_safe {

// Makes a group with all engines, and keeps track of it. Call it without the GIL.
std::shared_ptr<Group> open_group(GroupOptions group_options);

// Tells every job of this process why it is ending.
void publish_exit_reason(const std::string& words);

// Before a shrink: fails all groups of `job` with the loss that prompted it.
void fail_groups(const std::shared_ptr<Job>& job);

void interrupt_busy_groups();

// At exit: closes the groups that are left, and stops our threads from using the interpreter.
void close_all_groups();

}  // namespace ucc_safe

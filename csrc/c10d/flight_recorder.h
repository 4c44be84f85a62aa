// Writes our recent calls in the format of torch's Flight Recorder.
#pragma once

#include "runtime/group.h"

namespace ucc_safe {

// Covers the calls of `groups`, newest group first. Torch's settings say whether and where.
void dump_flight_record(const std::vector<std::shared_ptr<Group>>& groups);

}  // namespace ucc_safe

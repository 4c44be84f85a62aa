// The exact check of a call whose fingerprints differ between ranks.
#pragma once

#include "collectives/op.h"
#include "collectives/workspace.h"
#include "common/call.h"

namespace ucc_safe {

// Fingerprints have room only for digests, so they may differ where calls agree: a flat tensor
// fits any shape, for one. So all ranks exchange the details, and all reach the same verdict.
// Throws a MismatchError, or returns if the call may go on.
Task exact_check(const Op& op, Call& call, const GroupInfo& group_info, Workspace& workspace);

}  // namespace ucc_safe

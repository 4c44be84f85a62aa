// The exact check of a call whose fingerprints differ between ranks.
#pragma once

#include "collectives/guard.h"

namespace ucc_safe {

// Fingerprints have room only for digests, so they may differ where calls agree: a flat tensor
// fits any shape, for one. So all ranks exchange the details, and all reach the same verdict.
// Throws a MismatchError, or returns if the call may go on.
Task exact_check(const Op& op, Fingerprint own, Call& call, const GroupInfo& group_info,
                 Guard& guard);

}  // namespace ucc_safe

// UCC_SAFE_NONFINITE=raise: finds the ranks that bring a NaN or an infinity to a collective.
#pragma once

#include "runtime/group.h"
#include "tensors/tensor_op.h"

namespace ucc_safe {

// For CPU tensors, at the start of a collective. Compares the call, and throws Refusal on all ranks
// if any has such a value.
Task refuse_nonfinite(Guard& guard, const TensorOps& ops, const GroupInfo& group_info);

// The same as a blocking call of its own. It waits for the device, and throws Error.
void check_finite_on_device(Group& group, const TensorOps& ops, Seconds timeout);

}  // namespace ucc_safe

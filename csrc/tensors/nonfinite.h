// UCC_SAFE_NONFINITE=raise: finds the ranks that bring a NaN or an infinity to a collective.
#pragma once

#include "collectives/guard.h"
#include "tensors/tensor_op.h"

namespace ucc_safe {

// The first value in a rank's inputs that is not finite.
struct Nonfinite {
  enum class Value : std::int64_t { None, Nan, Infinity, MinusInfinity };

  Value value = Value::None;
  std::int64_t index = 0;    // in row-major order
  std::int64_t tensor = -1;  // which input, if there are several
};

// Waits for the device, if the tensors are on one.
Nonfinite find_nonfinite(const TensorOps& ops);

// Compares the call, and tells all ranks what each has found. Throws Refusal on all if any has.
Task refuse_nonfinite(Guard& guard, const TensorOps& ops, const GroupInfo& group_info,
                      Nonfinite own);

// A call that does only that. The caller must wait for it, and keep the arguments alive.
CallPtr make_nonfinite_check(const TensorOps& ops, const GroupInfo& group_info, Seconds timeout);

}  // namespace ucc_safe

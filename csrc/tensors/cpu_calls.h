// Calls on CPU tensors.
#pragma once

#include "tensors/tensor_call.h"

namespace ucc_safe {

// `rank` and `size` are the caller's in its group, and the group's.
TensorCallPtr make_cpu_collective(TensorOps ops, int rank, int size);
TensorCallPtr make_cpu_message(TensorOp tensor_op, int tag);

}  // namespace ucc_safe

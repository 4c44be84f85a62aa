// Calls on CPU tensors.
#pragma once

#include "tensors/tensor_call.h"

namespace ucc_safe {

// `rank` is this process's group rank, and `size` the group's size.
TensorCallPtr make_cpu_collective(TensorOps ops, int rank, int size);
TensorCallPtr make_cpu_message(TensorOp tensor_op, int tag);

}  // namespace ucc_safe

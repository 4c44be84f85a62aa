// Facts about CPU memory that torch's allocator did not provide, such as a mapped file.
#pragma once

#include "collectives/op.h"
#include "tensors/tensor_op.h"

namespace ucc_safe {

// These are thread-safe, and cost next to nothing for an ordinary tensor.
bool is_read_only(const at::Tensor& tensor);
// Of each argument, the first tensor that other processes can map.
SharedMemory shared_memory_of(const TensorOp& tensor_op);

}  // namespace ucc_safe

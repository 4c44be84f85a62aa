// Copies a TensorOp's device tensors to pinned host memory and back, on the current stream.
#pragma once

#include "tensors/tensor_op.h"

namespace ucc_safe {

// The copies are valid once the stream reaches this point. For a sparse tensor, this waits for
// that.
TensorOp copy_to_host(const TensorOp& tensor_op);
void copy_from_host(const TensorOp& host, const TensorOp& tensor_op);

}  // namespace ucc_safe

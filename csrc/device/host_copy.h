// Between a step on a device and its copy in pinned host memory. The copies are enqueued on the
// current stream.
#pragma once

#include "tensors/tensor_op.h"

namespace ucc_safe {

// The inputs are good once the stream has got this far. A sparse step waits for that.
TensorOp copy_to_host(const TensorOp& tensor_op);
void copy_from_host(const TensorOp& host, const TensorOp& tensor_op);

}  // namespace ucc_safe

// Between a step on a device and its copy in pinned host memory. The copies are enqueued on the
// current stream.
#pragma once

#include "tensors/tensor_op.h"

namespace ucc_safe {

// The inputs are good once the stream has got this far. A sparse step waits for that.
Step copy_to_host(const Step& step);
void copy_from_host(const Step& host, const Step& step);

}  // namespace ucc_safe

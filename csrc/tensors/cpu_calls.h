// Calls on CPU tensors.
#pragma once

#include "tensors/work.h"

namespace ucc_safe {

// The call is for start_call(). With `checks_finite`, it refuses NaNs and infinities.
TensorCallPtr make_cpu_call(TensorOps&& ops, const Group& group, const Request& request,
                            bool checks_finite);

}  // namespace ucc_safe

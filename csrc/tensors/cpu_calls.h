// Calls on CPU tensors.
#pragma once

#include "bootstrap/store_client.h"
#include "tensors/tensor_call.h"

namespace ucc_safe {

// `group_info` must live until the call is done.
TensorCallPtr make_cpu_collective(TensorOps ops, const GroupInfo& group_info,
                                  bool refuses_nonfinite = false);
TensorCallPtr make_cpu_message(TensorOp tensor_op, int tag);

}  // namespace ucc_safe

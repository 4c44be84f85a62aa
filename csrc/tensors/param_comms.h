// A call's `record_param_comms` event, from which tools read its name, sizes and group.
#pragma once

#include "bootstrap/store_client.h"
#include "tensors/tensor_op.h"

namespace ucc_safe {

// The calls that this thread has made of NCCL or XCCL, which record the event themselves.
inline thread_local std::uint64_t vendor_launches = 0;

void record_param_comms(const TensorOps& ops, const GroupInfo& group_info, const std::string& uid,
                        const std::string& description, std::uint64_t number);

}  // namespace ucc_safe

// Collectives on device tensors. The calling thread enqueues each on a stream.
#pragma once

#include "device/device_context.h"
#include "tensors/work.h"

namespace ucc_safe {

// These may return null for a blocking call. They raise ValueError for an unsupported call.
WorkPtr launch_collective(const ContextPtr& context, TensorOps ops, const Request& request);
// As on NCCL, it also waits for the current stream and for the group's collectives on the device.
WorkPtr launch_barrier(const ContextPtr& context, const Request& request);

// Chooses and connects the engines now, unless that has been done. All ranks must call it.
void connect(const ContextPtr& context, Seconds timeout);

}  // namespace ucc_safe

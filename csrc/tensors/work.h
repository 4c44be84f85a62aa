// Starts a call, and makes the Work that completes when its group finishes it.
#pragma once

#include "runtime/group.h"
#include "tensors/compat.h"
#include "tensors/tensor_call.h"

namespace ucc_safe {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The caller's options for one call.
struct Request {
  Seconds timeout{};
  bool async = true;
  int tag = 0;
};

// A blocking call returns no Work, as on NCCL, which saves a microsecond in Python. But torch waits
// on one under allow_inflight_collective_as_graph_input(), and its recorder learns from one.
bool needs_work(bool async);

// Submits the call, and waits for it unless it is async. Throws Error or Interrupted.
WorkPtr start_call(const std::shared_ptr<Group>& group, const TensorCallPtr& call,
                   const Request& request);

}  // namespace ucc_safe

// Sends and recvs of device tensors.
#pragma once

#include "device/device_collective.h"

namespace ucc_safe {

// The group's mailbox matches every message and compares its size. The data of one with tag 0
// between two GPUs takes their PairCommunicator, and that of any other goes through host memory.
//
// Once the pair is connected, a message is launched at once, a recv behind a gate that the match
// opens. Otherwise, or if an earlier message is still undecided, it is deferred: the pair's thread
// launches it after the match.
WorkPtr launch_message(const ContextPtr& context, TensorOp tensor_op, const Request& request);

// For a graph: launches them as one on the group's communicator, without a check.
WorkPtr capture_messages(const ContextPtr& context, const TensorOps& ops);

// The mailbox's way to the pairs of a context.
class DeviceDirectPath final : public DirectPath {
 public:
  explicit DeviceDirectPath(ContextPtr context) : context_(std::move(context)) {}

  std::uint64_t device() const override;
  void accept(int receiver) override;
  void carry(CallPtr message) override;

 private:
  const ContextPtr context_;
};

}  // namespace ucc_safe

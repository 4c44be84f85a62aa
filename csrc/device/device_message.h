// Sends and recvs of device tensors.
#pragma once

#include "device/device_context.h"
#include "tensors/work.h"

namespace ucc_safe {

// The group's P2PMatcher matches every message and checks its size. A message with tag 0 between
// two GPUs uses their PairCommunicator. All others go through host memory.
//
// Once the pair is connected, a message is launched at once; a recv waits behind a gate that the
// match opens. Before that, or if an earlier message is not launched yet, it is deferred: the
// pair's thread launches it after the match.
WorkPtr launch_message(const ContextPtr& context, TensorOp tensor_op, const Request& request);

// During graph capture: launches the messages as one batch on the group's communicator, unchecked.
WorkPtr capture_messages(const ContextPtr& context, const TensorOps& ops);

// Lets the P2PMatcher launch messages on a context's PairCommunicators.
class DeviceDirectPath final : public DirectPath {
 public:
  explicit DeviceDirectPath(ContextPtr context) : context_(std::move(context)) {}

  std::uint64_t device() const override { return context_->engines().identity_for_messages(); }
  void accept(int receiver) override;
  void carry(CallPtr message) override;

 private:
  const ContextPtr context_;
};

}  // namespace ucc_safe

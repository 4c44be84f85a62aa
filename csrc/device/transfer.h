// Collectives on device tensors, as rounds of a Transport.
#pragma once

#include "bootstrap/store_client.h"
#include "device/flat_call.h"
#include "engines/engine.h"

namespace ucc_safe {

// As on the CPU, the engine only moves bytes. Each share is reduced once, on its owner's device,
// by torch's kernels. A round is posted only when the stream has come to it, so a lost rank leaves
// nothing waiting on the device. For one thread, with the same stream current at every call.
class Transfer {
 public:
  Transfer(std::shared_ptr<Transport> transport, const GroupInfo& group_info, const TensorOps& ops);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  // Unless it has finished, peers may still reach its buffers, so those are leaked.
  ~Transfer();

  // Returns whether all its work is finished or enqueued. Throws what the Transport throws.
  bool advance();
  // Grows as long as it is not stuck.
  std::uint64_t progress() const { return progress_; }
  // As opposed to waiting for the stream.
  bool exchanging() const { return exchanging_; }

 private:
  struct Buffers {
    std::vector<FlatCall> calls;
    at::Tensor result;
    at::Tensor rows;
  };

  Task run();
  Task reduce(const FlatCall& call);
  Task broadcast(const FlatCall& call);
  Task reduce_shards(const Tensors& shards, const at::Tensor& result, const c10d::ReduceOp& op);
  Task swap();

  const std::shared_ptr<Transport> transport_;
  const int rank_;
  const int size_;
  const std::shared_ptr<Buffers> buffers_ = std::make_shared<Buffers>();
  // What swap() sends to each member, and where it puts what each sends. Undefined means nothing.
  Tensors to_;
  Tensors from_;
  std::uint64_t progress_ = 0;
  bool exchanging_ = false;
  bool finished_ = false;
  Task task_;
};

// Checks sums of two sizes. Throws SelfTestTimeout after some seconds, or EngineError.
void self_test(const std::shared_ptr<Transport>& transport, const GroupInfo& group_info,
               c10::Device device, const CancelCheck& cancel_check);

}  // namespace ucc_safe

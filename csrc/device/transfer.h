// Collectives on device tensors, as rounds of a Transport.
#pragma once

#include "bootstrap/store_client.h"
#include "device/flat_call.h"
#include "engines/engine.h"

namespace ucc_safe {

// As on the CPU, the engine only moves bytes. Each shard is reduced once, on its owner's device, by
// torch's kernels. A round is posted only when the stream has reached it, so a lost rank leaves
// nothing blocked on the device. Used by one thread, with the same stream current at every call.
class Transfer {
 public:
  Transfer(std::shared_ptr<Transport> transport, const GroupInfo& group_info, const TensorOps& ops);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  // If it has not finished, peers may still access its buffers, so those are leaked.
  ~Transfer();

  // Returns whether all its work is finished or enqueued. Throws what the Transport throws.
  bool advance();
  // Increases whenever it makes progress.
  std::uint64_t progress() const { return progress_; }
  // True during a round, and false while it waits for the stream.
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
  Task exchange();

  const std::shared_ptr<Transport> transport_;
  const int rank_;
  const int size_;
  const std::shared_ptr<Buffers> buffers_ = std::make_shared<Buffers>();
  // What exchange() sends to each rank and receives from it. An undefined tensor means no data.
  Tensors to_;
  Tensors from_;
  std::uint64_t progress_ = 0;
  bool exchanging_ = false;
  bool finished_ = false;
  Task task_;
};

// Checks allreduces of two sizes. Throws SetupTimeout after some seconds, or EngineError.
void self_test(const std::shared_ptr<Transport>& transport, const GroupInfo& group_info,
               c10::Device device, const CancelCheck& cancel_check);

}  // namespace ucc_safe

// The host's part of a device collective, which runs in the group's queue.
#pragma once

#include "device/device_context.h"
#include "tensors/tensor_call.h"

namespace ucc_safe {

// Compares the call across ranks. It holds no tensor, so a host that runs far ahead of its peers
// can still free memory, as it could with NCCL.
class CheckCall final : public Call {
 public:
  CheckCall(const TensorOps& ops, Seconds timeout);

  // Optional actions after the comparison. Set them before submitting.
  DeviceContext* selects_engines_for = nullptr;  // select its engines; the caller must wait
  Gate::Ticket ticket;                           // open this ticket
  // Wait for a Transfer that the caller drives, and then commit.
  bool commits_transfer = false;

  std::atomic<bool> is_compared{false};
  std::atomic<bool> is_transferred{false};
  std::atomic<std::uint64_t> transfer_progress{0};

 private:
  Task run(Guard& guard) override;

  c10::SmallVector<Op, 1> ops_;
};

// Runs the collective on copies in host memory, once a stream has made them.
class StagedCall final : public Call {
 public:
  StagedCall(TensorOps host_ops, const DeviceContext& context, c10::Stream stream, Seconds timeout);

  Gate::Ticket ticket;  // opened at the end; set it before submitting

 private:
  Task run(Guard& guard) override;
  void on_completed(std::shared_ptr<Call> self) noexcept override;

  TensorOps ops_;
  const int rank_;
  const int size_;
  const c10::Device device_;
  const StreamFlag downloaded_;
};

// A barrier that this rank joins once a stream has finished its enqueued work.
class DeviceBarrier final : public TensorCall {
 public:
  explicit DeviceBarrier(c10::Stream stream);

 private:
  Task run(Guard& guard) override;

  const StreamFlag drained_;
};

}  // namespace ucc_safe

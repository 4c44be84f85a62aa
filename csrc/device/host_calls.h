// The part of a device's collective that runs on the host, in the group's queue.
#pragma once

#include "device/device_context.h"
#include "tensors/tensor_call.h"

namespace ucc_safe {

// Compares the call across ranks. It holds no tensor, so that the host may be far ahead of its
// peers and still free memory as it would with NCCL.
class CheckCall final : public Call {
 public:
  CheckCall(const TensorOps& ops, Seconds timeout);

  // What follows the comparison; all optional. They are set before the call is submitted.
  DeviceContext* decides_for = nullptr;  // chooses its engines; the caller waits for that
  Gate::Ticket ticket;                   // opens it
  // For a transfer that the caller drives: waits for it, and then for all other ranks.
  bool commits_transfer = false;

  std::atomic<bool> is_compared{false};
  std::atomic<bool> is_transferred{false};
  std::atomic<std::uint64_t> transfer_progress{0};

 private:
  Task run(Guard& guard) override;

  c10::SmallVector<Op, 1> outlines_;
};

// Runs the collective on copies in host memory, once a stream has made them.
class StagedCall final : public Call {
 public:
  StagedCall(TensorOps host_ops, const DeviceContext& context, c10::Stream stream, Seconds timeout);

  Gate::Ticket ticket;  // to open at the end; set before the call is submitted

 private:
  Task run(Guard& guard) override;
  void on_completed(std::shared_ptr<Call> self) noexcept override;

  TensorOps ops_;
  const int rank_;
  const int size_;
  const c10::Device device_;
  const StreamFlag downloaded_;
};

// A barrier that this rank joins once a stream has done all that it holds.
class DeviceBarrier final : public TensorCall {
 public:
  explicit DeviceBarrier(c10::Stream stream);

 private:
  Task run(Guard& guard) override;

  const StreamFlag drained_;
};

}  // namespace ucc_safe

// The Work of a call that is already enqueued on a stream.
#pragma once

#include "device/device_context.h"
#include "tensors/compat.h"

namespace ucc_safe {

// As with torch's NCCL backend, wait() blocks the current stream and not the host, and the future
// is complete from the start. Thread-safe.
class DeviceWork final : public WorkBase {
 public:
  // `peer` is a message's. With `waits_for_check`, wait() also blocks the host until the peer has
  // made a matching call.
  DeviceWork(ContextPtr context, PendingWorkPtr work, Tensors outputs, int peer = 0,
             bool waits_for_check = false);

  bool isCompleted() override;
  bool isSuccess() const override { return !work_->failure(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  // With a timeout, it blocks the host until the device has finished.
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }
  void abort() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  FuturePtr getFutureResult() override { return work_->result.get(); }
  std::uint64_t getSequencenumber() const override { return work_->number(); }

 private:
  void raise_if_failed() const;
  void check_unmodified() const;
  bool has_finished_on_device() const;
  void wait_on_host(Seconds limit) const;

  const ContextPtr context_;
  const PendingWorkPtr work_;
  const Tensors outputs_;
  const int peer_;
  const bool waits_for_check_;
  std::once_flag making_future_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace ucc_safe

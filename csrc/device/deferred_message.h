// A send or recv of a device tensor that cannot be launched at once.
#pragma once

#include "device/device_context.h"
#include "tensors/tensor_call.h"

namespace ucc_safe {

// It is done once it has been launched, or its data has passed through host memory. A send works on
// a copy, so the caller's stream need not wait. A recv writes its tensor when the result is first
// requested.
class DeferredMessage final : public TensorCall,
                              public std::enable_shared_from_this<DeferredMessage> {
 public:
  // `device` becomes Envelope::device.
  DeferredMessage(TensorOp tensor_op, int tag, std::uint64_t device, ContextPtr context);
  DeferredMessage(const DeferredMessage&) = delete;
  DeferredMessage& operator=(const DeferredMessage&) = delete;
  ~DeferredMessage() override;

  // Called on the pair's thread.
  void launch(PairCommunicator& pair);

  std::vector<c10::Device> devices() const override { return {context_->device()}; }
  void order_stream() override;
  bool has_finished_on_device() override;

 private:
  bool sends() const { return signature.kind == CallKind::Send; }
  void download();
  void count_as_deferred(int change) const;
  void on_granted() override;
  const std::byte* payload() override;
  void on_completing() noexcept override;
  void prepare_thread() const noexcept override { dedicate_thread_to(context_->device()); }
  std::optional<c10::Stream> stream_for_future() const override {
    return pooled_stream(context_->device(), false);
  }
  void raise_if_lost() const;
  const Event& finish_recv(c10::Stream stream);

  const ContextPtr context_;
  FlatCall flat_;
  const Event start_;
  at::Tensor host_;

  PendingWorkPtr work_;  // set before done(), unless the data goes through host memory

  // For a send through host memory.
  bool is_download_requested_ = false;  // for the driving thread
  std::unique_ptr<StreamFlag> downloaded_;
  std::atomic<const std::byte*> host_data_{nullptr};  // set after downloaded_

  std::once_flag finishing_;
  std::unique_ptr<Event> end_;
};

}  // namespace ucc_safe

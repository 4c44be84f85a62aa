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
  DeferredMessage(TensorOp tensor_op, int tag, std::uint64_t device,
                  std::shared_ptr<DeviceContext> context);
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
  const std::byte* payload() override { return is_downloaded() ? host_data_ : nullptr; }
  bool is_downloaded() const { return has_flag_ && downloaded_->is_set(); }
  void on_completing() noexcept override;
  void prepare_thread() const noexcept override { dedicate_thread_to(context_->device()); }
  std::optional<c10::Stream> stream_for_future() const override {
    return pooled_stream(context_->device(), false);
  }
  void raise_if_lost() const;
  const Event& finish_recv(c10::Stream stream);

  const std::shared_ptr<DeviceContext> context_;
  FlatCall flat_;
  const Event start_;
  at::Tensor host_;

  // The pair's thread sets each of these once: work_ before done(), and the next two before
  // has_flag_.
  PendingWorkPtr work_;
  const std::byte* host_data_ = nullptr;
  std::unique_ptr<StreamFlag> downloaded_;
  std::atomic<bool> has_flag_{false};

  bool is_granted_ = false;  // for the driving thread

  std::once_flag finishing_;
  std::unique_ptr<Event> end_;
};

}  // namespace ucc_safe

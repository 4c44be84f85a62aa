// What all calls on device tensors share: their place in the caller's streams.
#pragma once

#include "backend/device/lane.h"
#include "backend/tensor_call.h"
#include "core/supervisor.h"

namespace ucc_safe {

// A call starts behind what the caller's stream held when it was made. It is done() once all its
// work on the device is enqueued; its end then orders the stream of whoever waits.
class DeviceCall : public TensorCall, public std::enable_shared_from_this<DeviceCall> {
 public:
  DeviceCall(Steps steps, std::shared_ptr<Lane> lane);

  std::vector<c10::Device> devices() const final { return {lane_->device()}; }
  void order_stream() final;
  bool has_landed() final;

 protected:
  // Once done() without failure: where the results are ready. Throws Error if they never will be.
  virtual const Mark& end() = 0;

  // Puts `stream` behind the caller's, and keeps the tensors' memory for it.
  void start_on(c10::Stream stream) const;
  // Has the lane watch what the delegate has just launched for its collective stream.
  std::shared_ptr<Flight> take_off(DeviceDelegate::WorkPtr work) const;
  const Mark& end_of_flight() const;

  const std::shared_ptr<Lane> lane_;
  const Mark start_;
  std::shared_ptr<Flight> flight_;  // set before done(), if the delegate has the call

 private:
  void complete(c10::ivalue::Future& future, c10::IValue value) final;
};

// These check that the lane can serve the call, and raise ValueError if not.
TensorCallPtr make_device_collective(Steps steps, std::shared_ptr<Lane> lane);
TensorCallPtr make_device_message(Step step, int tag, std::shared_ptr<Lane> lane);

// `what` cannot go through host memory unless a CPU engine is named.
void check_may_stage(const Lane& lane, CallKind call, std::string_view what);

}  // namespace ucc_safe

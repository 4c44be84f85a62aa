#include "backend/device/device_call.h"

#include "backend/python.h"

namespace ucc_safe {

DeviceCall::DeviceCall(Steps steps, std::shared_ptr<Lane> lane)
    : TensorCall(std::move(steps)),
      lane_(std::move(lane)),
      start_(current_stream(lane_->device())) {}

void DeviceCall::start_on(c10::Stream stream) const {
  start_.precede(stream);
  for (const Step& step : steps()) {
    for (const Side* side : {&step.in, &step.out}) {
      for (const at::Tensor& tensor : side->tensors) {
        keep_for(tensor, stream);
      }
    }
  }
}

std::shared_ptr<Flight> DeviceCall::take_off(DeviceDelegate::WorkPtr work) const {
  auto flight = std::make_shared<Flight>(signature.kind, number(), timeout);
  flight->work = std::move(work);
  flight->end = std::make_shared<Mark>(lane_->collective_stream());
  lane_->flights().add(flight);
  return flight;
}

const Mark& DeviceCall::end_of_flight() const {
  try {
    if (flight_->lost) {
      lane_->flights().check();
    }
  } catch (const Error& error) {
    Failure failure = error.failure();
    if (failure.kind != Failure::Kind::Timeout) {
      failure.message =
          cat(name_call(*this, lane_->group().party()), " cannot finish: ", failure.message);
    }
    throw Error(failure);
  }
  return *flight_->end;
}

void DeviceCall::order_stream() {
  const c10::Stream stream = current_stream(lane_->device());
  python::translate_errors([&] { end().precede(stream); });
  for (const Step& step : steps()) {
    if (step.signature.kind == CallKind::SparseAllReduce) {
      keep_for(step.out.tensors[0], stream);  // its new parts were allocated on our stream
    }
  }
}

bool DeviceCall::has_landed() {
  return python::translate_errors([&] {
    const bool passed = end().passed();
    end();  // an abort makes it pass as well
    return passed;
  });
}

// A future records its event on the current stream.
void DeviceCall::complete(c10::ivalue::Future& future, c10::IValue value) {
  std::optional<c10::StreamGuard> guard;
  try {
    guard.emplace(pooled_stream(lane_->device(), false));
    order_stream();
  } catch (const std::exception&) {
    future.setError(std::current_exception());
    return;
  }
  future.markCompleted(std::move(value));
}

void check_may_stage(const Lane& lane, CallKind call, std::string_view what) {
  TORCH_CHECK_VALUE(lane.may_stage(), call_name(call), ": ", what, " on ", lane.device(),
                    " must go through host memory, but UCC_SAFE_ENGINES names no engine for that; "
                    "add shm, ucc or gloo");
}

}  // namespace ucc_safe

#include "backend/device/device_message.h"

#include "backend/device/host_copy.h"
#include "backend/staging.h"
#include "core/doorbell.h"

namespace ucc_safe {

DeviceMessage::DeviceMessage(Step step, int tag, std::shared_ptr<Lane> lane)
    : DeviceCall({std::move(step)}, std::move(lane)) {
  const c10::DeviceGuard guard(lane_->device());
  host_ = make_twin(steps()[0]);
  envelope = {signature.rank == Signature::kNoRank ? kAnyPeer : host_.root, tag,
              Staging(host_, 0).op().out[0]};
}

void DeviceMessage::choose_way() {
  ++lane_->unlaunched;
  envelope.may_bypass = lane_->delegates_messages() && !envelope.data.empty() &&
                        envelope.peer != lane_->group().party().rank;
  if (!envelope.may_bypass) {
    on_bypass_decided(false);
  }
}

bool DeviceMessage::reserve_bypass() {
  return lane_->launcher().reserve(std::static_pointer_cast<DeviceMessage>(shared_from_this()),
                                   lane_.get());
}

void DeviceMessage::on_bypass_decided(bool taken) {
  held = taken || signature.kind == CallKind::Send;
  if (!taken) {
    --lane_->unlaunched;
  }
  if (held && !taken) {
    lane_->copier().post([this, self = shared_from_this()] { return download(); });
  }
  way_ = taken ? Way::Delegate : Way::Host;
  Doorbell::own().ring();
}

bool DeviceMessage::download() try {
  if (done()) {
    return true;
  }
  if (!end_) {
    const c10::StreamGuard guard(lane_->message_stream());
    start_on(lane_->message_stream());
    copy_to_host(steps()[0], host_);
    end_.emplace(lane_->message_stream());
  }
  if (!end_->passed()) {
    return false;
  }
  held = false;
  Doorbell::own().ring();
  return true;
} catch (const std::exception& error) {
  fail_group(error);
  return true;
}

// NCCL can deadlock if two ends group their messages differently, so each goes alone.
void DeviceMessage::launch(std::vector<std::shared_ptr<DeviceMessage>> batch) {
  std::erase_if(batch, [](const auto& one) { return one->way_ != Way::Delegate; });
  std::ranges::sort(batch, {}, [](const auto& one) {
    const bool sends = one->signature.kind == CallKind::Send;
    return std::pair(one->envelope.stamp,
                     sends ? one->lane_->group().party().rank : one->envelope.peer);
  });
  for (const auto& one : batch) {
    if (!one->done()) {
      one->launch_alone();
    }
  }
}

void DeviceMessage::launch_alone() try {
  const c10::StreamGuard guard(lane_->collective_stream());
  lane_->flights().check();
  start_on(lane_->collective_stream());
  Steps matched = steps();
  matched[0].root = envelope.peer;
  flight_ = take_off(lane_->delegate().exchange(matched));
  --lane_->unlaunched;
  lane_->count_launch();
  held = false;
} catch (const std::exception& error) {
  fail_group(error);
}

void DeviceMessage::fail_group(const std::exception& error) const {
  for (Stopwatch waited; !done() && waited.elapsed() < kDiagnosisTime;) {
    std::this_thread::sleep_for(10ms);
  }
  lane_->group().fail(failure_on(lane_->group().party().own_global_rank(), error));
}

// What a recv has got through the host goes to the device when someone first asks for it.
const Mark& DeviceMessage::end() {
  if (flight_) {
    return end_of_flight();
  }
  const std::scoped_lock lock(mutex_);
  if (!end_) {
    const c10::StreamGuard guard(lane_->message_stream());
    start_on(lane_->message_stream());
    copy_from_host(host_, steps()[0]);
    end_.emplace(lane_->message_stream());
  }
  return *end_;
}

TensorCallPtr make_device_message(Step step, int tag, std::shared_ptr<Lane> lane) {
  check_may_stage(*lane, step.signature.kind, "a message");
  auto call = std::make_shared<DeviceMessage>(std::move(step), tag, std::move(lane));
  call->choose_way();
  return call;
}

}  // namespace ucc_safe

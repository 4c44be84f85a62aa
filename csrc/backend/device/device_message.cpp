// A send or recv of a device tensor, through host memory and the group's mailbox.
#include "backend/device/device_call.h"
#include "backend/device/host_copy.h"
#include "backend/staging.h"
#include "core/doorbell.h"

namespace ucc_safe {
namespace {

class DeviceMessage final : public DeviceCall {
 public:
  DeviceMessage(Step step, int tag, std::shared_ptr<Lane> lane)
      : DeviceCall({std::move(step)}, std::move(lane)) {
    const c10::StreamGuard guard(lane_->message_stream());
    held = signature.kind == CallKind::Send;
    if (held) {
      start_on(lane_->message_stream());
    }
    host_ = copy_to_host(steps()[0]);
    if (held) {
      end_.emplace(lane_->message_stream());
    }
    envelope = {signature.rank == Signature::kNoRank ? kAnyPeer : host_.root, tag,
                Staging(host_, 0).op().out[0]};
  }

  void release_when_copied() {
    lane_->copier().post([this, self = shared_from_this()] {
      try {
        if (done() || !end_->passed()) {
          return done();
        }
        held = false;
        Doorbell::own().ring();
      } catch (const std::exception& error) {
        const int rank = lane_->group().party().own_global_rank();
        lane_->group().fail({Failure::Kind::Other,
                             {rank},
                             cat("it failed on rank ", rank, ": ", first_line(error))});
      }
      return true;
    });
  }

 private:
  // What a recv has got goes to the device when someone first asks for it.
  const Mark& end() override {
    const std::scoped_lock lock(mutex_);
    if (!end_) {
      const c10::StreamGuard guard(lane_->message_stream());
      start_on(lane_->message_stream());
      copy_from_host(host_, steps()[0]);
      end_.emplace(lane_->message_stream());
    }
    return *end_;
  }

  Step host_;
  std::mutex mutex_;
  std::optional<Mark> end_;
};

}  // namespace

TensorCallPtr make_device_message(Step step, int tag, std::shared_ptr<Lane> lane) {
  check_may_stage(*lane, step.signature.kind, "a message");
  auto call = std::make_shared<DeviceMessage>(std::move(step), tag, std::move(lane));
  if (call->held) {
    call->release_when_copied();
  }
  return call;
}

}  // namespace ucc_safe

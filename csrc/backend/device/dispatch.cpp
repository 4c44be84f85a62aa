#include "backend/device/dispatch.h"

#include <ATen/DeviceAccelerator.h>

#include "backend/device/inline_calls.h"
#include "backend/validation.h"

namespace ucc_safe {
namespace {

c10::Device device_of(const Step& step) {
  return (step.out.tensors.empty() ? step.in : step.out).tensors[0].device();
}

// The steps run one after another, so an output that came twice would be reduced twice.
void check_apart(const Steps& steps) {
  Tensors outputs;
  for (const Step& step : steps) {
    std::ranges::copy_if(step.out.tensors, std::back_inserter(outputs), &at::Tensor::has_storage);
  }
  check_writable(outputs, {steps.front().signature.kind, "the list of outputs"});
}

}  // namespace

TensorCallPtr DeviceDispatch::make_call(Steps steps, int tag, const std::shared_ptr<Group>& group,
                                        const c10::intrusive_ptr<c10d::Store>& store) {
  const CallKind kind = steps.front().signature.kind;
  const c10::Device device = device_of(steps.front());
  for (const Step& step : steps) {
    TORCH_CHECK_VALUE(device_of(step) == device, call_name(kind), ": one tensor is on ", device,
                      " and another on ", device_of(step));
  }
  TORCH_CHECK_VALUE(at::accelerator::isAccelerator(device.type()), call_name(kind),
                    ": no engine serves tensors on ", device);
  if (steps.size() > 1) {
    check_apart(steps);
  }
  group->refuse_if_forked();
  std::call_once(opening_, [&] {
    lane_ = Lane::open(group, device, store);
    is_open_ = true;
  });
  TORCH_CHECK_VALUE(device == lane_->device(), call_name(kind), ": the tensor is on ", device,
                    ", but this rank uses group \"", group->party().name, "\" on ", lane_->device(),
                    "; make a group for each device");

  const bool is_dense = std::ranges::none_of(
      steps, [](const Step& step) { return step.signature.kind == CallKind::SparseAllReduce; });
  if (group->party().size() == 1 && !is_message(kind) && is_dense) {
    return make_local_call(std::move(steps), lane_);
  }
  if (is_capturing()) {
    return make_captured_call(std::move(steps), tag, lane_, batch_ ? &*batch_ : nullptr);
  }
  return is_message(kind) ? make_device_message(std::move(steps.front()), tag, lane_)
                          : make_device_collective(std::move(steps), lane_);
}

TensorCallPtr DeviceDispatch::make_barrier() {
  if (!is_open_ || lane_->group().forked()) {
    return nullptr;
  }
  TORCH_CHECK_VALUE(!is_capturing(), "barrier cannot be captured in a graph: it needs the host");
  return make_device_collective(Steps(1), lane_);
}

bool DeviceDispatch::is_capturing() const {
  return is_open_ && !lane_->group().forked() &&
         ucc_safe::is_capturing(current_stream(lane_->device()));
}

void DeviceDispatch::start_batch() {
  if (is_capturing()) {
    batch_.emplace();
  }
}

void DeviceDispatch::end_batch() {
  if (!batch_) {
    return;
  }
  const Steps messages = std::move(*batch_);
  batch_.reset();
  if (!messages.empty()) {
    lane_->delegate().exchange(messages);
  }
}

std::optional<DeviceDispatch::Status> DeviceDispatch::describe(Group::Status& status) const {
  if (!is_open_) {
    return std::nullopt;
  }
  return Status{c10::DeviceTypeName(lane_->device().type(), true), lane_->describe(status)};
}

void DeviceDispatch::close(const Watch& watch) {
  if (is_open_) {
    lane_->close(watch);
  }
}

DeviceDispatch::~DeviceDispatch() {
  if (is_open_ && lane_->group().forked()) {
    leak(std::move(lane_));
  }
}

void DeviceDispatch::close_all(const Watch& watch) { Lane::close_all(watch); }

void DeviceDispatch::stop_threads() { Attendant::stop_all(); }

}  // namespace ucc_safe

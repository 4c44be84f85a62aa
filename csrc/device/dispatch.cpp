#include "device/dispatch.h"

#include <ATen/DeviceAccelerator.h>

#include "device/device_collective.h"
#include "device/device_watchdog.h"
#include "tensors/batch_work.h"
#include "tensors/interpreter.h"
#include "tensors/profiler.h"
#include "tensors/validation.h"

namespace ucc_safe {
namespace {

c10::Device device_of(const TensorOp& tensor_op) {
  return (tensor_op.out.tensors.empty() ? tensor_op.in : tensor_op.out).tensors[0].device();
}

c10::Device device_of(const TensorOps& ops) {
  const std::string_view call = call_name(ops.front().signature.kind);
  const c10::Device device = device_of(ops.front());
  for (const TensorOp& tensor_op : ops) {
    UCC_SAFE_CHECK_ARGUMENT(device_of(tensor_op) == device, call, ": one tensor is on ", device,
                            " and another on ", device_of(tensor_op));
  }
  return device;
}

}  // namespace

DeviceDispatch::DeviceDispatch(std::shared_ptr<Group> group, StorePtr store, VendorOptions options)
    : group_(std::move(group)), options_(std::move(options)), store_(std::move(store)) {}

DeviceDispatch::~DeviceDispatch() {
  if (group_->forked()) {
    leak(group_);
    leak(context_);
  }
}

const ContextPtr& DeviceDispatch::open(c10::Device device, std::string_view call) {
  if (!is_open_) {
    UCC_SAFE_CHECK_ARGUMENT(at::accelerator::isAccelerator(device.type()), call,
                            ": no engine serves tensors on ", device);
    const bool is_alone = group_->group_info().size() == 1;
    UCC_SAFE_CHECK_ARGUMENT(
        is_alone || !ucc_safe::is_capturing(current_stream(device)), call,
        " cannot be captured in a graph: run one collective on this group and device "
        "before the capture");
    const std::scoped_lock lock(mutex_);
    if (!store_) {
      throw Error(group_->destroyed());
    }
    if (!is_open_) {
      const auto context = std::make_shared<DeviceContext>(group_, device, store_, options_);
      if (!is_alone) {
        DeviceWatchdog::instance().add(context);
      }
      context_ = context;
      group_->set_direct_path(&direct_path_.emplace(context));
      is_open_ = true;
    }
  }
  UCC_SAFE_CHECK_ARGUMENT(device == context_->device(), call, ": the tensor is on ", device,
                          ", but this rank uses group \"", group_->group_info().name, "\" on ",
                          context_->device(), "; make a group for each device");
  return context_;
}

// Submits the call to the failed group, so that it raises as usual and the other ranks are told.
void DeviceDispatch::refuse_after_failure(c10::Device device, const TensorOps& ops) {
  group_->refuse_if_forked();
  auto cause =
      is_open_ ? context_->pending().failure() : DeviceWatchdog::instance().stop_of(device);
  if (!cause && is_open_ && context_->has_failed) {
    cause = group_->status().failure;  // the watchdog still waits for earlier kernels
  }
  if (cause) {
    group_->fail(*cause);
    start_call(group_, std::make_shared<TensorCall>(ops), {.timeout = kForever, .async = false});
  }
}

WorkPtr DeviceDispatch::post(TensorOps ops, const Request& request) {
  const c10::Device device = device_of(ops);
  refuse_after_failure(device, ops);
  const ContextPtr& context = open(device, call_name(ops.front().signature.kind));
  python::note_device_call();
  return context->with_stop_reason([&] { return launch(context, std::move(ops), request); });
}

WorkPtr DeviceDispatch::launch(const ContextPtr& context, TensorOps ops, const Request& request) {
  const Signature& signature = ops.front().signature;
  if (!is_message(signature.kind)) {
    const ProfiledLaunch profiled(ops);
    return launch_collective(context, std::move(ops), request);
  }
  if (!is_capturing()) {
    return launch_message(context, std::move(ops.front()), request);
  }
  context->engines().check_may_capture(signature.kind);
  UCC_SAFE_CHECK_ARGUMENT(
      request.tag == 0 && signature.rank != Signature::kNoRank, call_name(signature.kind),
      " cannot be captured in a graph: there, a message needs its peer and has no tag");
  if (!batch_) {
    return capture_messages(context, ops);
  }
  batch_->push_back(std::move(ops.front()));
  return c10::make_intrusive<BatchWork>(std::vector<WorkPtr>());
}

WorkPtr DeviceDispatch::post_barrier(const Request& request) {
  refuse_after_failure(context_->device(), TensorOps(1));
  return context_->with_stop_reason([&] { return launch_barrier(context_, request); });
}

void DeviceDispatch::connect(c10::Device device, Seconds timeout) {
  refuse_after_failure(device, TensorOps(1));
  ucc_safe::connect(open(device, "device_id"), timeout);
}

c10::intrusive_ptr<c10d::Backend> DeviceDispatch::vendor_backend(bool connects, Seconds timeout) {
  const c10::Device device = is_open_ ? context_->device()
                                      : c10::Device(at::getAccelerator(true).value_or(c10::kCUDA),
                                                    at::accelerator::getDeviceIndex());
  const ContextPtr& context = open(device, "NCCL");
  if (connects) {
    refuse_after_failure(device, TensorOps(1));
    ucc_safe::connect(context, timeout);
  }
  if (group_->group_info().size() == 1) {
    const std::scoped_lock lock(mutex_);
    if (!own_vendor_) {
      const auto vendor = context->make_vendor(group_->group_info().ranks, false);
      vendor->torch_backend()->eagerConnectSingleDevice(device);
      own_vendor_ = vendor;
    }
    return own_vendor_->torch_backend();
  }
  const EngineSelection& engines = context->engines();
  UCC_SAFE_CHECK_ARGUMENT(engines.may_use_vendor(), "group \"", group_->group_info().name,
                          "\" does not use NCCL on ", device, "; see ucc_safe.status()");
  return engines.vendor()->torch_backend();
}

c10::intrusive_ptr<c10d::Backend> DeviceDispatch::connected_backend(c10::DeviceIndex index) const {
  const bool has_it =
      is_open() && context_->device().index() == index && context_->engines().vendor_is_connected();
  return has_it ? context_->engines().vendor()->torch_backend() : nullptr;
}

bool DeviceDispatch::is_capturing() const {
  return is_open() && !context_->pending().failure() &&
         ucc_safe::is_capturing(current_stream(context_->device()));
}

void DeviceDispatch::start_batch() {
  if (is_capturing()) {
    batch_.emplace();
  }
}

void DeviceDispatch::end_batch() {
  if (const auto messages = std::exchange(batch_, std::nullopt); messages && !messages->empty()) {
    capture_messages(context_, *messages);
  }
}

std::optional<DeviceDispatch::Status> DeviceDispatch::describe(Group::Status& status) const {
  if (!is_open_) {
    return std::nullopt;
  }
  return Status{c10::DeviceTypeName(context_->device().type(), true),
                context_->engines().describe(status)};
}

void DeviceDispatch::close(const CancelCheck& cancel_check) {
  if (group_->forked()) {
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    store_.reset();
  }
  if (is_open_) {
    context_->close(cancel_check);
  }
}

}  // namespace ucc_safe

#include "device/device_work.h"

#include "tensors/interpreter.h"
#include "tensors/profiler.h"

namespace ucc_safe {

DeviceWork::DeviceWork(ContextPtr context, PendingWorkPtr work, Tensors outputs, int peer,
                       bool waits_for_check)
    : WorkBase(context->group_info().rank,
               label_of({.kind = work->kind(), .rank = 0, .dtype = {}}).type),
      context_(std::move(context)),
      work_(std::move(work)),
      outputs_(std::move(outputs)),
      peer_(peer),
      waits_for_check_(waits_for_check) {}

void DeviceWork::raise_if_failed() const {
  context_->group().refuse_if_forked();
  if (const auto failure = work_->failure()) {
    throw Error(*failure);
  }
}

bool DeviceWork::has_finished_on_device() const {
  raise_if_failed();
  const bool finished = work_->is_checked() &&
                        context_->with_stop_reason([&] { return work_->has_finished_on_device(); });
  raise_if_failed();  // an abort ends the kernel too
  return finished;
}

bool DeviceWork::isCompleted() {
  const bool finished = python::translate_errors([&] { return has_finished_on_device(); });
  if (finished) {
    work_->release_tensors();
  }
  return finished;
}

std::exception_ptr DeviceWork::exception() const {
  const auto failure = work_->failure();
  return failure ? python::make_error(*failure) : nullptr;
}

int DeviceWork::sourceRank() const {
  TORCH_CHECK(work_->kind() == CallKind::Recv, "only a recv has a source");
  return peer_;
}

std::vector<at::Tensor> DeviceWork::result() {
  wait(kNoTimeout);
  return outputs_;
}

void DeviceWork::wait_on_host(Seconds limit) const {
  Stopwatch waited;
  context_->wait_until([&] { return has_finished_on_device() || waited.elapsed() >= limit; });
  if (!has_finished_on_device()) {
    throw Error(Failure::Kind::Timeout, {},
                cat(work_->name(context_->group_info()),
                    " had not finished when the timeout of this wait expired after ", limit.count(),
                    " s; the call goes on"));
  }
}

// A kernel that was launched before any stream waited for the call races with it.
void DeviceWork::check_unmodified() const {
  if (is_message(work_->kind()) || work_->number() <= context_->last_awaited) {
    return;
  }
  context_->last_awaited = work_->number();
  try {
    work_->check_unmodified();
  } catch (const std::runtime_error& error) {
    if (!has_finished_on_device()) {
      const Failure cause = failure_on(context_->group_info().own_global_rank(), error);
      context_->group().fail(cause);
      throw Error(failure_of(work_->name(context_->group_info()), cause));
    }
  }
}

bool DeviceWork::wait(std::chrono::milliseconds timeout) {
  python::translate_errors([&] {
    if (timeout != kNoTimeout) {
      wait_on_host(timeout);
    } else if (waits_for_check_) {
      context_->group().wait(*work_->check(), kForever, python::check_signals);
    }
    work_->demand();  // first, so that a failure either sees it or is raised here
    raise_if_failed();
    check_unmodified();
    context_->with_stop_reason([&] { work_->block(current_stream(context_->device())); });
  });
  work_->release_tensors();
  c10d::Work::synchronize();  // takes it off torch's list of unwaited functional collectives
  return true;
}

void DeviceWork::abort() {
  if (!work_->failure() && !isCompleted()) {
    python::note_failure_known();
    context_->group().abort(python::exception_remark());
  }
}

c10::intrusive_ptr<c10::ivalue::Future> DeviceWork::getFuture() {
  std::call_once(making_future_, [&] {
    const c10::Device device = context_->device();
    future_ =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device});
    work_->demand();
    if (const std::exception_ptr error = exception()) {
      future_->setError(error);
      return;
    }
    // A future records its event on the current stream, which must not wait for the call unless
    // it has to join a capture.
    const c10::Stream current = current_stream(device);
    const c10::Stream stream = is_capturing(current) ? current : pooled_stream(device, false);
    const c10::StreamGuard guard(stream);
    context_->last_awaited = std::max(context_->last_awaited.load(), work_->number());
    work_->allow_resizing();
    work_->block(stream);
    future_->markCompleted(outputs_);
  });
  return future_;
}

}  // namespace ucc_safe

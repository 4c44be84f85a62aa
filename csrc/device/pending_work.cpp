#include "device/pending_work.h"

#include <c10/util/ScopeExit.h>

namespace ucc_safe {

PendingWork::PendingWork(const Call& call, CallPtr check, std::unique_ptr<StorageGuard> tensors)
    : kind_(call.signature.kind),
      number_(call.number()),
      timeout_(call.timeout),
      check_(std::move(check)),
      tensors_(std::move(tensors)) {}

void PendingWork::demand() {
  is_awaited = true;
  if (check_) {
    check_->demand();
  }
}

bool PendingWork::has_finished_on_device() const {
  return work_ ? has_finished(*work_) : event_ && event_->query();
}

void PendingWork::block(c10::Stream stream) const {
  if (work_) {
    const c10::StreamGuard guard(stream);
    work_->synchronize();
  } else {
    event_->block(stream);
  }
}

void PendingWork::check_unmodified() const {
  const std::scoped_lock lock(mutex_);
  if (tensors_) {
    tensors_->check_unmodified();
  }
}

void PendingWork::allow_resizing() {
  const std::scoped_lock lock(mutex_);
  if (tensors_) {
    tensors_->end();
  }
}

void PendingWork::release_tensors() {
  std::unique_ptr<StorageGuard> dying;
  const std::scoped_lock lock(mutex_);
  dying.swap(tensors_);
}

std::optional<Failure> PendingWork::failure() const {
  if (check_ && check_->done() && check_->failure()) {
    return check_->failure();
  }
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void PendingQueue::launch(const PendingWorkPtr& work, c10::function_ref<void()> enqueue) {
  std::unique_lock lock(mutex_);
  if (failure_) {
    throw Error(failure_of(work->name(group_info_), *failure_));
  }
  if (works_.empty()) {
    since_progress_ = {};
  }
  works_.push_back(work);
  lock.unlock();
  const auto mark_launched = c10::make_scope_exit([&] { work->is_launched_ = true; });
  enqueue();
}

std::vector<PendingWorkPtr> PendingQueue::retire() {
  std::vector<PendingWorkPtr> finished;
  bool collectives_are_stuck = false;  // collectives finish in order
  for (PendingWorkPtr& work : contents()) {
    const bool is_collective = !is_message(work->kind());
    if (is_collective && collectives_are_stuck) {
      continue;
    }
    if (work->is_launched_ && work->is_checked() && work->has_finished_on_device()) {
      waited_ += work->start_ ? work->start_->time_until(*work->event_) : 0s;
      finished.push_back(std::move(work));
    } else {
      if (work->is_launched_ && work->start_ && !work->started_ && work->start_->query()) {
        work->started_ = Clock::now();
      }
      collectives_are_stuck |= is_collective;
    }
  }
  const std::scoped_lock lock(mutex_);
  if (failure_ || finished.empty()) {
    return {};  // after an abort, every call looks finished
  }
  since_progress_ = {};
  for (const PendingWorkPtr& work : finished) {
    work->result.set(std::nullopt);
    work->is_retired_ = true;
  }
  std::erase_if(works_, [](const auto& work) { return work->is_retired_; });
  return finished;
}

void PendingQueue::report_to(Group& group) {
  Group::DeviceCall oldest;
  for (const PendingWorkPtr& work : contents()) {
    if (work->is_launched_ && work->start_) {
      if (oldest.call.expired()) {
        oldest = {work->check_, work->started_, false};
      }
      oldest.is_awaited |= work->is_awaited;
    }
  }
  group.note_device_progress(std::move(oldest), std::exchange(waited_, 0s));
}

std::vector<PendingWorkPtr> PendingQueue::contents() const {
  const std::scoped_lock lock(mutex_);
  return works_;
}

bool PendingQueue::empty() const {
  const std::scoped_lock lock(mutex_);
  return works_.empty();
}

bool PendingQueue::is_launching() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(works_, [](const auto& work) { return !work->is_launched_; });
}

std::optional<Failure> PendingQueue::find_timeout(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  const auto oldest = std::ranges::find_if(works_, &PendingWork::is_checked);
  if (oldest == works_.end()) {
    since_progress_ = {};
    return std::nullopt;
  }
  const PendingWork& work = **oldest;
  if (since_progress_.elapsed() < work.timeout_) {
    return std::nullopt;
  }
  return Failure{Failure::Kind::Timeout, group_info_.ranks,
                 cat(work.name(group_info_), " reached its timeout after ", work.timeout_.count(),
                     " s: it was launched on ", device, ", but the device of at least one of ",
                     name_ranks(group_info_.ranks), " has not done its part")};
}

void PendingQueue::fail(const Failure& cause) {
  const std::scoped_lock lock(mutex_);
  if (failure_) {
    return;
  }
  failure_ = cause;
  for (const PendingWorkPtr& work : works_) {
    const std::scoped_lock work_lock(work->mutex_);
    work->failure_ = failure_of(work->name(group_info_), cause);
    work->result.set(cause);
    leak(work);
    if (work->recorded_) {  // freeing it on a stopped device would end the process
      leak(std::make_shared<c10::Storage>(work->recorded_->lock()));
    }
  }
}

std::optional<Failure> PendingQueue::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

}  // namespace ucc_safe

#include "device/pair_communicator.h"

#include "common/blocking_pool.h"
#include "device/device_context.h"
#include "tensors/staging.h"

namespace ucc_safe {

void PairCommunicator::post(std::function<void()> job) {
  const std::scoped_lock lock(jobs_mutex_);
  if (!is_running_) {
    run_in_pool([self = shared_from_this()] { self->run_jobs(); });
    is_running_ = true;
    ++pending_launches();
  }
  jobs_.emplace_back(
      [this, owner = context_.shared_from_this(), job = std::move(job)] { run(job); });
}

void PairCommunicator::run_jobs() {
  std::unique_lock lock(jobs_mutex_);
  while (!jobs_.empty()) {
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    std::exchange(job, nullptr)();  // dropping its tensors may take the GIL
    lock.lock();
  }
  is_running_ = false;
  --pending_launches();
}

void PairCommunicator::run(const std::function<void()>& job) try {
  dedicate_thread_to(context_.device());
  if (!stream_) {
    stream_ = std::make_unique<PrivateStream>(context_.device());
  }
  const c10::StreamGuard stream_guard(*stream_);
  const BelowAutograd guard;
  job();
} catch (const std::exception& error) {
  context_.fail(error);
}

bool PairCommunicator::is_idle() const {
  const std::scoped_lock lock(jobs_mutex_);
  return !is_running_;
}

void PairCommunicator::connect() {
  if (is_connected_) {
    return;
  }
  const int self = context_.group_info().own_global_rank();
  const int other = context_.group_info().ranks[peer_];
  vendor_ = context_.make_vendor(
      kind_ == CallKind::Send ? std::vector{self, other} : std::vector{other, self}, true);
  gate_ = std::make_unique<Gate>(context_.has_gates() && kind_ == CallKind::Recv);
  vendor_->connect_for_messages();
  is_connected_ = true;
}

void PairCommunicator::launch(const at::Tensor& bytes, const PendingWorkPtr& work,
                              Gate::Ticket ticket) {
  work->remember_storage(bytes);
  context_.pending().launch(work, [&] {
    if (ticket.word != nullptr) {
      Gate::block(current_stream(context_.device()), ticket);
    }
    work->set_end(vendor_->launch_message(bytes));
  });
  ++context_.engines().vendor_calls;
}

void PairCommunicator::open_gate() const {
  if (is_connected_) {
    gate_->open_all();
  }
}

}  // namespace ucc_safe

#include "device/pair_communicator.h"

#include "common/blocking_pool.h"

namespace ucc_safe {

void PairCommunicator::post(std::function<void()> job) {
  const std::scoped_lock lock(jobs_mutex_);
  if (!is_running_) {
    run_in_pool([self = shared_from_this()] { self->run_jobs(); });
    is_running_ = true;
    ++pending_launches();
  }
  jobs_.push_back(std::move(job));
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

bool PairCommunicator::is_idle() const {
  const std::scoped_lock lock(jobs_mutex_);
  return !is_running_;
}

void PairCommunicator::set_connection(std::shared_ptr<VendorBackend> vendor, Gate gate) {
  connection_ = std::make_unique<Connection>(Connection{std::move(vendor), gate});
  is_connected_ = true;
}

}  // namespace ucc_safe

#include "backend/device/attendant.h"

#include "backend/device/streams.h"
#include "base/log.h"
#include "base/process.h"
#include "core/doorbell.h"

namespace ucc_safe {
namespace {

// Calls come in bursts, and waking a thread costs as much as a small one.
constexpr Seconds kLinger = 200us;

struct Staff {
  std::mutex mutex;
  std::list<Attendant> attendants;
};

}  // namespace

Attendant& Attendant::find(c10::Device device, bool ordered) {
  auto& staff = per_process<Staff>();
  const std::scoped_lock lock(staff.mutex);
  for (Attendant& one : staff.attendants) {
    if (one.device_ == device && one.ordered_ == ordered) {
      return one;
    }
  }
  return staff.attendants.emplace_back(device, ordered);
}

void Attendant::stop_all() {
  auto& staff = per_process<Staff>();
  const std::scoped_lock lock(staff.mutex);
  for (Attendant& one : staff.attendants) {
    one.stopped_ = true;
    const std::unique_lock idle(one.polling_, std::chrono::system_clock::now() + 1s);
  }
}

Attendant::Attendant(c10::Device device, bool ordered) : device_(device), ordered_(ordered) {
  start_thread(ordered ? "ucc_safe:launch" : "ucc_safe:copy", [this] { run(); }).detach();
}

void Attendant::post(Job job, const void* owner) {
  {
    const std::scoped_lock lock(mutex_);
    inbox_.emplace_back(std::move(job), owner);
    has_mail_ = true;
  }
  posted_.notify_one();
  Doorbell::own().ring();
}

void Attendant::run() {
  try {
    dedicate_thread_to(device_);
  } catch (const c10::Error& error) {
    log(Level::Debug, error.what());  // each job then fails, and says why
  }
  Backoff backoff(Backoff::Role::Caller);
  for (Jobs jobs;;) {
    if (jobs.empty()) {
      await_mail();
    }
    if (has_mail_) {
      const std::scoped_lock lock(mutex_);
      has_mail_ = false;
      jobs.splice(jobs.end(), inbox_);
    }
    std::unique_lock polling(polling_);
    if (stopped_) {
      leak(std::make_shared<Jobs>(std::move(jobs)));  // their tensors would want the GIL
      return;
    }
    const bool advanced = poll(jobs);
    polling.unlock();
    if (std::exchange(stays_awake_, false)) {
      backoff.reset();
      std::this_thread::yield();
    } else {
      advanced ? backoff.reset() : backoff.pause(ordered_);
    }
  }
}

void Attendant::await_mail() {
  for (Stopwatch waited; !has_mail_ && waited.elapsed() < kLinger;) {
    std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  posted_.wait(lock, [&] { return has_mail_.load(); });
}

bool Attendant::poll(Jobs& jobs) const {
  const std::size_t before = jobs.size();
  for (auto next = jobs.begin(); next != jobs.end();) {
    if (ordered_ && next->second != jobs.front().second) {
      break;
    }
    next = next->first() ? jobs.erase(next) : std::next(next);
  }
  return jobs.size() < before;
}

}  // namespace ucc_safe

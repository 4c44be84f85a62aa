#include "runtime/progress.h"

#include "common/doorbell.h"
#include "common/weak_registry.h"
#include "runtime/group.h"

namespace ucc_safe {
namespace {

constexpr auto kDoze = 1ms;
constexpr int kDozesBeforeSleep = 20;
constexpr auto kDrainInterval = 10ms;

thread_local bool is_progress_thread = false;

}  // namespace

bool Progress::on_its_thread() { return is_progress_thread; }

void Progress::start() {
  const std::scoped_lock lock(mutex_);
  if (!is_started_) {
    start_thread("ucc_safe:drive", [this] { run(); }).detach();
    is_started_ = true;
  }
}

void Progress::schedule(std::shared_ptr<Group> group, bool urgent) {
  const std::scoped_lock lock(mutex_);
  if (!contains(groups_, group)) {
    groups_.push_back(std::move(group));
  }
  scheduled_lately_ = true;
  wake(urgent);
}

void Progress::drain(Drainables engines, std::unique_ptr<GroupMembership> membership) {
  reaper_.add(std::move(engines), std::move(membership));
  const std::scoped_lock lock(mutex_);
  wake(true);
}

void Progress::decline_requests() {
  must_decline_requests_ = true;
  const std::scoped_lock lock(mutex_);
  wake(false);
}

void Progress::wake(bool urgent) {
  if (state_ == State::Working) {
    Doorbell::own().ring();
  } else if (urgent || state_ == State::Asleep) {
    wakeup_.notify_one();
  }
}

void Progress::run() {
  is_progress_thread = true;
  Backoff backoff(Backoff::Role::Background);
  std::vector<std::shared_ptr<Group>> groups;
  Clock::time_point next_drain{};
  for (int dozes = 0;;) {
    if (const auto now = Clock::now(); now >= next_drain) {
      reaper_.poll();
      if (must_decline_requests_.exchange(false)) {
        for (const auto& group : per_process<WeakRegistry<Group>>().newest_first()) {
          group->poll_requests(true);
        }
      }
      next_drain = now + kDrainInterval;
    }
    {
      std::unique_lock lock(mutex_);
      // A waiting thread schedules its group again when it stops waiting.
      std::erase_if(groups_, [](const auto& group) { return !group->busy() || group->driven(); });
      groups = groups_;
      if (groups.empty()) {
        backoff.reset();
        dozes =
            std::exchange(scheduled_lately_, false) ? 0 : std::min(dozes + 1, kDozesBeforeSleep);
        state_ = dozes < kDozesBeforeSleep ? State::Dozing : State::Asleep;
        if (state_ == State::Asleep && reaper_.empty()) {
          wakeup_.wait(lock);
        } else {
          wakeup_.wait_for(lock, state_ == State::Dozing ? kDoze : kDrainInterval);
        }
        state_ = State::Working;
        continue;
      }
    }
    bool advanced = false;
    bool will_ring = true;
    for (const auto& group : groups) {
      advanced |= group->poll();
      will_ring = will_ring && group->will_ring();
    }
    advanced ? backoff.reset() : backoff.pause(will_ring);
  }
}

}  // namespace ucc_safe

#include "runtime/reaper.h"

#include "common/blocking_pool.h"

namespace ucc_safe {
namespace {

// The NIC may still be sending this rank's last bytes.
constexpr Seconds kDrainAtExit = 1s;
constexpr Seconds kReapAtExit = 2s;

}  // namespace

void Reaper::add(Drainables engines, std::unique_ptr<GroupMembership> membership) {
  const std::scoped_lock lock(mutex_);
  entries_.push_back({std::move(membership), std::move(engines)});
}

bool Reaper::empty() const {
  const std::scoped_lock lock(mutex_);
  return entries_.empty() || stopped_;
}

// Drained entries are polled too: ranks release engines in different orders, and a release waits
// for its peers to poll.
void Reaper::poll() {
  const std::scoped_lock lock(mutex_);
  if (stopped_) {
    return;
  }
  for (Entry& entry : entries_) {
    const bool lost = entry.membership->first_loss().has_value();
    if (!lost) {
      std::ranges::for_each(entry.engines, &Drainable::poll_ignoring_errors);
    }
    entry.is_drained = lost || entry.membership->all_others_left();
    if (entry.is_drained && !reaping_) {
      reaping_ = try_run_in_pool([this] { reap(); });
    }
  }
}

void Reaper::reap() {
  while (true) {
    std::list<Entry> taken;
    {
      const std::scoped_lock lock(mutex_);
      const auto is_drained = std::ranges::find_if(entries_, &Entry::is_drained);
      if (is_drained == entries_.end() || stopped_) {
        reaping_ = false;
        return;
      }
      taken.splice(taken.end(), entries_, is_drained);
    }
    if (taken.front().membership->all_others_left()) {
      std::ranges::for_each(taken.front().engines, &Drainable::release);
    }
  }
}

void Reaper::stop() {
  const auto wait_until = [&](Seconds limit, const auto& ready) {
    for (Stopwatch waited; waited.elapsed() < limit; std::this_thread::sleep_for(2ms)) {
      const std::scoped_lock lock(mutex_);
      if (ready()) {
        return;
      }
    }
  };
  wait_until(kDrainAtExit, [&] { return entries_.empty(); });
  std::list<Entry> abandoned;
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    abandoned.swap(entries_);
  }
  wait_until(kReapAtExit, [&] { return !reaping_; });
}

}  // namespace ucc_safe

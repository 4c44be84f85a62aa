#include "runtime/reaper.h"

#include "common/blocking_pool.h"

namespace ucc_safe {
namespace {

// The NIC may still be sending this rank's last bytes.
constexpr auto kDrainAtExit = 1s;
constexpr auto kReapAtExit = 2s;

}  // namespace

void Reaper::add(Drainables engines, std::unique_ptr<GroupMembership> membership) {
  const std::scoped_lock lock(mutex_);
  entries_.push_back({std::move(membership), std::move(engines)});
}

bool Reaper::empty() const {
  const std::scoped_lock lock(mutex_);
  return entries_.empty() || stopped_;
}

void Reaper::poll() {
  const std::scoped_lock lock(mutex_);
  if (stopped_) {
    return;
  }
  std::erase_if(entries_, [&](Entry& entry) {
    if (entry.membership && !entry.membership->first_loss() &&
        !entry.membership->all_others_left()) {
      std::ranges::for_each(entry.engines, &Drainable::poll_ignoring_errors);
      return false;
    }
    return try_release(entry);
  });
}

bool Reaper::try_release(Entry& entry) {
  const auto taken = std::make_shared<Entry>(std::move(entry));
  ++releasing_;
  const bool is_started = try_run_in_pool([this, taken] {
    std::ranges::for_each(taken->engines, &Drainable::release);
    *taken = {};
    --releasing_;
  });
  if (!is_started) {
    --releasing_;
    entry = std::move(*taken);
  }
  return is_started;
}

void Reaper::stop() {
  wait_briefly(kDrainAtExit, [&] { return empty(); });
  std::list<Entry> abandoned;
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    abandoned.swap(entries_);
  }
  wait_briefly(kReapAtExit, [&] { return releasing_ == 0; });
}

}  // namespace ucc_safe

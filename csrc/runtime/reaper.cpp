#include "runtime/reaper.h"

namespace ucc_safe {
namespace {

// A card may still be sending this rank's last bytes.
constexpr Seconds kLingerAtExit = 1s;
constexpr Seconds kReapAtExit = 2s;

}  // namespace

void Retirement::add(Lingerers engines, std::unique_ptr<Attendance> attendance) {
  const std::scoped_lock lock(mutex_);
  entries_.push_back({std::move(attendance), std::move(engines)});
}

bool Retirement::empty() const {
  const std::scoped_lock lock(mutex_);
  return entries_.empty() || stopped_;
}

// Ripe entries are polled as well: ranks release in different orders, and each waits for the other.
void Retirement::poll() {
  const std::scoped_lock lock(mutex_);
  if (stopped_) {
    return;
  }
  for (Entry& entry : entries_) {
    const bool lost = entry.attendance->first_loss().has_value();
    if (!lost) {
      std::ranges::for_each(entry.engines, &Lingerer::poll_quietly);
    }
    entry.ripe = lost || entry.attendance->all_others_left();
    if (entry.ripe && !std::exchange(reaping_, true)) {
      start_thread("ucc_safe:reap", [this] { reap(); }).detach();
    }
  }
}

void Retirement::reap() {
  while (true) {
    std::list<Entry> taken;
    {
      const std::scoped_lock lock(mutex_);
      const auto ripe = std::ranges::find_if(entries_, &Entry::ripe);
      if (ripe == entries_.end() || stopped_) {
        reaping_ = false;
        return;
      }
      taken.splice(taken.end(), entries_, ripe);
    }
    if (taken.front().attendance->all_others_left()) {
      std::ranges::for_each(taken.front().engines, &Lingerer::release);
    }
  }
}

void Retirement::stop() {
  const auto wait_until = [&](Seconds limit, const auto& ready) {
    for (Stopwatch waited; waited.elapsed() < limit; std::this_thread::sleep_for(2ms)) {
      const std::scoped_lock lock(mutex_);
      if (ready()) {
        return;
      }
    }
  };
  wait_until(kLingerAtExit, [&] { return entries_.empty(); });
  std::list<Entry> abandoned;
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    abandoned.swap(entries_);
  }
  wait_until(kReapAtExit, [&] { return !reaping_; });
}

}  // namespace ucc_safe

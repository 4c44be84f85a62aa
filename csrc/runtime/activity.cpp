#include "runtime/activity.h"

#include <sys/time.h>
#include <unistd.h>

#include "common/codec.h"
#include "runtime/group.h"

namespace ucc_safe {
namespace {

constexpr Seconds kLongestBetweenChecks = 5 * kCancelCheckInterval;
constexpr Seconds kFinishSlack = 500ms;
constexpr std::size_t kNamingsKept = 4096;
constexpr std::size_t kMembersShown = 16;
constexpr std::size_t kWaitsListed = 256;

bool has_alarm() {
  itimerval timer{};
  getitimer(ITIMER_REAL, &timer);
  return timer.it_value.tv_sec != 0 || timer.it_value.tv_usec != 0;
}

}  // namespace

void Activity::add(Group& group) {
  const std::scoped_lock lock(groups_mutex_);
  groups_.push_back(&group);
}

void Activity::remove(Group& group) {
  const std::scoped_lock lock(groups_mutex_);
  std::erase(groups_, &group);
}

void Activity::note_naming(const std::string& name, const std::vector<int>& members) {
  const auto shown = window(std::span(members), 0, kMembersShown);
  std::string text = name_ranks({shown.begin(), shown.end()});
  if (members.size() > kMembersShown) {
    text += cat(", and ", members.size() - kMembersShown, " more (#",
                hex(checksum(encode(members))), ")");
  }
  const std::scoped_lock lock(mutex_);
  if (const auto earlier = std::ranges::find(namings_, name, &Naming::name);
      earlier != namings_.end()) {
    earlier->members.clear();  // the program has reset torch's counter, so the name says nothing
    return;
  }
  namings_.push_front({name, text, false});
  namings_.resize(std::min(namings_.size(), kNamingsKept));
}

void Activity::note_failed_creation(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (const auto naming = std::ranges::find(namings_, name, &Naming::name);
      naming != namings_.end()) {
    naming->has_failed = true;
  }
}

std::vector<Naming> Activity::namings(const std::vector<std::string>& names) const {
  const std::scoped_lock lock(mutex_);
  return filtered(namings_, [&](const Naming& naming) {
    return contains(names, naming.name) && !naming.members.empty();
  });
}

bool Activity::may_have_waited(Seconds duration) const {
  const auto now = Clock::now();
  const bool is_quiet = now - pace.totals().last_finish + kFinishSlack >= duration;
  const std::scoped_lock lock(mutex_);
  return is_quiet || std::ranges::any_of(blocked_, [&](const Entry& entry) {
           return entry.wait.is_on_main_thread && now - entry.began >= duration;
         });
}

std::vector<Activity::Entry> Activity::blocked_now() const {
  const std::scoped_lock lock(mutex_);
  return filtered(blocked_, [](const Entry& entry) {
    return Clock::now() - entry.seen <= kLongestBetweenChecks;
  });
}

RankStatus Activity::status(bool lists_threads) {
  RankStatus status;
  std::vector<Entry> blocked = blocked_now();
  // This comes first, so that the calls of a thread that has just ended are seen below.
  if (lists_threads) {
    const std::vector<pthread_t> threads = transformed(blocked, &Entry::thread);
    status.why_not_blocked = std::ranges::any_of(blocked, &Entry::expires)
                                 ? "is in a wait that expires"
                             : blocked.empty() ? "has no thread blocked in a call"
                             : has_alarm()     ? "has set an alarm"
                                               : program_hooks.find_other_actor(threads);
    const std::vector<Entry> still = blocked_now();
    const auto id = [](const Entry& entry) { return entry.wait.id; };
    status.is_blocked =
        status.why_not_blocked.empty() && std::ranges::equal(blocked, still, {}, id, id);
    blocked = still;
  }
  const auto now = Clock::now();
  for (Entry& entry : blocked) {
    entry.wait.seconds = Seconds(now - entry.began).count();
    status.waits.push_back(std::move(entry.wait));
  }

  std::vector<Wait> unattended;
  {
    const std::scoped_lock lock(groups_mutex_);
    for (Group* group : groups_) {
      group->describe(status, unattended);
    }
  }
  for (Wait& wait : unattended) {
    const auto is_same = [&](const Wait& one) {
      return one.call_id() == wait.call_id() && one.is_on_device == wait.is_on_device;
    };
    if (status.waits.size() < kWaitsListed && std::ranges::none_of(status.waits, is_same)) {
      status.waits.push_back(std::move(wait));
    }
  }
  const Pace::Totals totals = pace.totals();
  for (Wait& wait : status.waits) {
    wait.holds_up_rank = wait.is_on_main_thread || wait.is_on_device ||
                         Seconds(wait.seconds) <= now - totals.last_finish + kFinishSlack;
  }
  status.calls = totals.calls;
  status.bytes = totals.bytes;

  const auto log = std::make_unique<CallLog::Snapshot>();
  CallLog::instance().copy_to(*log);
  status.last_call = log->size == 0 ? "" : describe(log->entries[log->size - 1]).view();
  status.refusal = log->refusal.view();
  return status;
}

void Activity::end_waits(const std::vector<std::uint64_t>& ids, const Failure& cause) {
  const std::scoped_lock lock(mutex_);
  for (Entry& entry : blocked_) {
    if (contains(ids, entry.wait.id)) {
      entry.failure = cause;
    }
  }
}

BlockedThread::BlockedThread(std::shared_ptr<Activity> activity, Wait wait, bool expires)
    : activity_(std::move(activity)) {
  const std::scoped_lock lock(activity_->mutex_);
  wait.id = ++activity_->last_id_;
  wait.is_on_main_thread = gettid() == getpid();
  entry_ = activity_->blocked_.insert(activity_->blocked_.end(), {std::move(wait), expires});
}

BlockedThread::~BlockedThread() {
  if (!fork_guard_.forked()) {  // a signal handler may fork
    const std::scoped_lock lock(activity_->mutex_);
    activity_->blocked_.erase(entry_);
  }
}

std::optional<Failure> BlockedThread::check() {
  const auto now = Clock::now();
  const std::scoped_lock lock(activity_->mutex_);
  if (now - std::exchange(entry_->seen, now) > kLongestBetweenChecks) {
    entry_->wait.id = ++activity_->last_id_;  // what was known about this thread is outdated
    entry_->failure.reset();
  }
  return entry_->failure;
}

}  // namespace ucc_safe

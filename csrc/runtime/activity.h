// Keeps track of what this rank is doing in one job, so that it can tell the others.
#pragma once

#include <list>
#include <mutex>

#include "common/program_hooks.h"
#include "runtime/pace.h"
#include "runtime/rank_status.h"

namespace ucc_safe {

class Group;

// Thread-safe.
class Activity {
 public:
  // status() takes the groups' locks, so call these without one.
  void add(Group& group);
  void remove(Group& group);

  // Records what this rank passed to new_group(), whether or not it is a member.
  void note_naming(const std::string& name, const std::vector<int>& members);
  void note_failed_creation(const std::string& name);
  std::vector<Naming> namings(const std::vector<std::string>& names) const;

  // Cheap, and false while calls keep finishing and no thread is blocked.
  bool may_have_waited(Seconds duration) const;
  // With `lists_threads`, it takes the GIL to find out whether the rank is blocked.
  RankStatus status(bool lists_threads);
  // Makes the threads that are still blocked in these waits fail.
  void end_waits(const std::vector<std::uint64_t>& ids, const Failure& cause);

  Pace pace;

 private:
  friend class BlockedThread;

  struct Entry {
    Wait wait;
    bool expires = false;
    pthread_t thread = pthread_self();
    Clock::time_point began = Clock::now();
    Clock::time_point seen = began;
    std::optional<Failure> failure{};
  };

  std::vector<Entry> blocked_now() const;

  std::mutex groups_mutex_;  // taken before a group's locks
  std::vector<Group*> groups_;

  mutable std::mutex mutex_;  // guards the rest
  std::list<Entry> blocked_;
  std::uint64_t last_id_ = 0;
  std::deque<Naming> namings_;
};

// A program that chooses a timeout this short may count on it to expire, and then go on.
inline constexpr Seconds kShortTimeout = 10s;

// Exists while the thread that made it is in a wait that has lasted a while.
class BlockedThread {
 public:
  BlockedThread(std::shared_ptr<Activity> activity, Wait wait, bool expires);
  BlockedThread(const BlockedThread&) = delete;
  BlockedThread& operator=(const BlockedThread&) = delete;
  ~BlockedThread();

  // Call with every CancelCheck: a thread that stops calling is running a signal handler, and no
  // longer counts as blocked. Returns a cause once the wait is known to be hopeless.
  std::optional<Failure> check();

 private:
  const std::shared_ptr<Activity> activity_;
  const ForkGuard fork_guard_;
  std::list<Activity::Entry>::iterator entry_;
};

}  // namespace ucc_safe

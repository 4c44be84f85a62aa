#include "c10d/failure_hooks.h"

#include "c10d/flight_recorder.h"
#include "common/blocking_pool.h"
#include "common/failure_listener.h"
#include "common/log.h"
#include "common/weak_registry.h"

namespace ucc_safe {
namespace {

struct AllHooks {
  WeakRegistry<FailureHooks> registry;
  std::atomic<bool> has_new_failure{false};
  std::recursive_mutex running;  // a hook may destroy a group
  bool is_finished = false;
};

void warn_if_it_throws(const char* what, const std::function<void()>& function) try {
  function();
} catch (const std::exception& error) {
  log(Level::Warning, cat(what, " failed: ", first_line(error)));
}

// One pool thread serves a burst of failures, such as a notice from each of many ranks.
void on_failure() {
  if (!per_process<AllHooks>().has_new_failure.exchange(true)) {
    try_run_in_pool([] { warn_if_it_throws("handling a failed group", FailureHooks::run_due); });
  }
}

}  // namespace

std::shared_ptr<FailureHooks> FailureHooks::watch(const std::shared_ptr<Group>& group) {
  auto hooks = std::make_shared<FailureHooks>();
  hooks->group_ = group;
  per_process<AllHooks>().registry.add(hooks);
  failure_listener = on_failure;
  return hooks;
}

void FailureHooks::run_due() {
  auto& all = per_process<AllHooks>();
  const std::scoped_lock lock(all.running);
  if (all.is_finished || !all.has_new_failure.exchange(false)) {
    return;
  }
  std::vector<std::shared_ptr<FailureHooks>> due;
  std::vector<std::shared_ptr<Group>> groups;
  for (const auto& hooks : all.registry.newest_first()) {
    if (auto group = hooks->is_stopped_ ? nullptr : hooks->group_.lock()) {
      groups.push_back(std::move(group));
      if (groups.back()->status().failure && !std::exchange(hooks->has_run_, true)) {
        due.push_back(hooks);
      }
    }
  }
  if (!due.empty()) {
    warn_if_it_throws("the Flight Recorder's dump", [&] { dump_flight_record(groups); });
  }
  std::ranges::for_each(due, &FailureHooks::run);
}

void FailureHooks::finish() {
  run_due();
  auto& all = per_process<AllHooks>();
  const std::scoped_lock lock(all.running);
  all.is_finished = true;
}

void FailureHooks::set(std::int64_t id, std::function<void()> hook) {
  const std::scoped_lock lock(mutex_);
  hook ? void(hooks_[id] = std::move(hook)) : void(hooks_.erase(id));
}

void FailureHooks::run() {
  std::unique_lock lock(mutex_);
  const auto hooks = std::exchange(hooks_, {});  // a copy would take the GIL, which set() holds
  lock.unlock();
  for (const auto& [id, hook] : hooks) {
    warn_if_it_throws("an abort hook", hook);
  }
}

}  // namespace ucc_safe

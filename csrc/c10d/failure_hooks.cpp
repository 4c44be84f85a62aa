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
  std::atomic<bool> has_news{false};
  std::mutex running;
  bool is_finished = false;
};

// One pool thread serves a burst of failures, such as a notice from each of many ranks.
void on_failure() {
  if (!per_process<AllHooks>().has_news.exchange(true)) {
    try_run_in_pool(FailureHooks::run_due);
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

void FailureHooks::run_due() try {
  auto& all = per_process<AllHooks>();
  const std::scoped_lock lock(all.running);
  if (all.is_finished || !all.has_news.exchange(false)) {
    return;
  }
  bool has_failed = false;
  std::vector<std::shared_ptr<Group>> groups;
  for (const auto& hooks : all.registry.newest_first()) {
    if (auto group = hooks->is_over_ ? nullptr : hooks->group_.lock()) {
      groups.push_back(std::move(group));
      if (!hooks->has_run_ && groups.back()->status().failure) {
        has_failed = true;
        hooks->run();
      }
    }
  }
  if (has_failed) {
    dump_flight_record(groups);
  }
} catch (const std::exception& error) {
  log(Level::Warning, cat("cannot record the failure for torch's tools: ", first_line(error)));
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
  has_run_ = true;
  std::unique_lock lock(mutex_);
  const auto hooks = hooks_;
  lock.unlock();  // set() is called with the GIL
  for (const auto& [id, hook] : hooks) {
    hook();
  }
}

}  // namespace ucc_safe

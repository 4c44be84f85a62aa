#include "backend/live_groups.h"

#include "backend/callbacks.h"
#include "backend/device/dispatch.h"
#include "backend/python.h"
#include "backend/stacks.h"
#include "core/progress.h"
#include "engines/factory.h"

namespace ucc_safe {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Group>> groups;
};

// The newest first.
std::vector<std::shared_ptr<Group>> live_groups() {
  auto& registry = per_process<Registry>();
  const std::scoped_lock lock(registry.mutex);
  std::vector<std::shared_ptr<Group>> groups;
  for (const auto& entry : registry.groups) {
    if (auto group = entry.lock()) {
      groups.push_back(std::move(group));
    }
  }
  std::ranges::reverse(groups);
  return groups;
}

}  // namespace

std::shared_ptr<Group> open_group(Charter charter) {
  const Surroundings surroundings{python::check_signals, python::describe_stacks,
                                  python::dump_stacks, engine_candidates, make_engine_for_one};
  auto group =
      python::translate_errors([&] { return found_group(std::move(charter), surroundings); });
  auto& registry = per_process<Registry>();
  const std::scoped_lock lock(registry.mutex);
  std::erase_if(registry.groups, [](const auto& entry) { return entry.expired(); });
  registry.groups.push_back(group);
  return group;
}

void publish_last_words(const std::string& words) {
  for (const auto& group : live_groups()) {
    if (const auto job = group->job()) {
      job->board().monitor().publish_last_words(words);
    }
  }
}

void fail_groups(const std::shared_ptr<Job>& job) {
  const Failure cause = job->begin_shrink();
  for (const auto& group : live_groups()) {
    if (group->job() == job) {
      group->fail(cause);
    }
  }
}

void interrupt_busy_groups() {
  for (const auto& group : live_groups()) {
    if (group->busy()) {
      group->interrupt();
    }
  }
}

void close_all_groups() {
  const auto close_all = [](const Watch& watch) {
    DeviceDispatch::close_all(watch);
    for (const auto& group : live_groups()) {
      group->close("", watch);
    }
  };
  try {
    close_all(python::check_signals);
  } catch (const Interrupted&) {
    std::ranges::for_each(live_groups(), &Group::abort);
    close_all([] {});
  }
  Progress::instance().stop_lingering();
  DeviceDispatch::stop_threads();
  Callbacks::instance().stop();
  python::retire();
}

}  // namespace ucc_safe

#include "c10d/live_groups.h"

#include "common/weak_registry.h"
#include "device/device_watchdog.h"
#include "engines/local/local_engine.h"
#include "runtime/progress.h"
#include "tensors/callback_executor.h"
#include "tensors/cpu_engines.h"
#include "tensors/interpreter.h"

namespace ucc_safe {
namespace {

std::vector<std::shared_ptr<Group>> live_groups() {
  return per_process<Census<Group>>().newest_first();
}

}  // namespace

std::shared_ptr<Group> open_group(Charter charter) {
  const Surroundings surroundings{python::check_signals, python::describe_stacks,
                                  python::dump_stacks, engine_candidates, make_local_engine};
  auto group =
      python::translate_errors([&] { return found_group(std::move(charter), surroundings); });
  per_process<Census<Group>>().add(group);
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
  python::note_failure_known();
  const Failure cause = job->begin_shrink();
  for (const auto& group : live_groups()) {
    if (group->job() == job) {
      group->fail(cause);
    }
  }
}

void interrupt_busy_groups() {
  DeviceWatchdog::instance().interrupt_busy_groups();
  for (const auto& group : live_groups()) {
    if (group->busy()) {
      group->interrupt();
    }
  }
}

void close_all_groups() {
  const auto close_all = [](const Watch& watch) {
    DeviceWatchdog::instance().close_all(watch);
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
  Callbacks::instance().stop();
  python::retire();
}

}  // namespace ucc_safe

#include "c10d/live_groups.h"

#include "c10d/failure_hooks.h"
#include "c10d/lazy_views.h"
#include "common/weak_registry.h"
#include "device/device_watchdog.h"
#include "runtime/progress.h"
#include "tensors/callback_executor.h"
#include "tensors/cpu_engines.h"
#include "tensors/interpreter.h"
#include "tensors/labels.h"

namespace ucc_safe {
namespace {

constexpr Seconds kCallbacksWhenFailing = 2s;

struct DefaultGroups : WeakRegistry<Group> {};

std::vector<std::shared_ptr<Group>> live_groups() {
  return per_process<WeakRegistry<Group>>().newest_first();
}

}  // namespace

std::shared_ptr<Group> open_group(GroupOptions group_options) {
  static std::once_flag torch_is_hooked;
  std::call_once(torch_is_hooked, [] {
    follow_labels();
    pass_lazy_views_through();
  });
  const bool is_default = group_options.is_world && !group_options.is_side;
  auto group = python::translate_errors(
      [&] { return build_group(std::move(group_options), engine_factories); });
  if (is_default) {
    per_process<DefaultGroups>().add(group);
  }
  per_process<WeakRegistry<Group>>().add(group);
  return group;
}

void publish_exit_reason(const std::string& reason) {
  for (const auto& group : live_groups()) {
    if (const auto job = group->job()) {
      job->view().detector().publish_exit_reason(reason);
    }
  }
}

void fail_groups(const std::shared_ptr<Job>& job) {
  python::note_failure_known();
  const Failure cause = job->begin_shrink(python::exception_remark());
  for (const auto& group : live_groups()) {
    if (group->job() == job) {
      group->fail(cause);
    }
  }
}

std::optional<Failure> first_known_loss() {
  for (const auto& group : per_process<DefaultGroups>().newest_first()) {
    const auto job = group->job();
    if (auto loss = job ? job->first_loss() : std::nullopt) {
      return loss;
    }
  }
  return std::nullopt;
}

bool any_group_is_busy() { return std::ranges::any_of(live_groups(), &Group::busy); }

void interrupt_busy_groups() {
  DeviceWatchdog::instance().interrupt_busy_groups();
  for (const auto& group : live_groups()) {
    if (group->busy()) {
      group->interrupt("");
    }
  }
}

void close_all_groups(const std::string& remark) {
  FailureHooks::finish();
  const auto close_all = [&](bool is_hurried, const CancelCheck& cancel_check) {
    // Callbacks may make more calls, and calls that finish now may have callbacks.
    if (!is_hurried) {
      CallbackExecutor::instance().drain(kForever, cancel_check);
    }
    for (const auto& group : live_groups()) {
      group->begin_close(is_hurried);
    }
    // A callback may use any group, so none closes before all have run.
    for (const auto& group : filtered(live_groups(), &Group::has_futures)) {
      group->finish_calls(cancel_check);
    }
    DeviceWatchdog::instance().close_all(cancel_check);
    for (const auto& group : live_groups()) {
      group->close(remark, cancel_check);
    }
    CallbackExecutor::instance().drain(is_hurried ? kCallbacksWhenFailing : kForever, cancel_check);
  };
  try {
    close_all(!remark.empty(), python::check_signals);
  } catch (const Interrupted& interrupted) {
    for (const auto& group : live_groups()) {
      group->interrupt(interrupted.remark);
    }
    close_all(true, [] {});
  }
  Progress::instance().stop_draining();
  CallbackExecutor::instance().stop();
  python::retire();
}

}  // namespace ucc_safe

#include "device/device_watchdog.h"

#include <unistd.h>

#include "common/blocking_pool.h"
#include "common/log.h"
#include "diagnostics/report.h"
#include "tensors/interpreter.h"

namespace ucc_safe {
namespace {

using Contexts = std::vector<ContextPtr>;

constexpr auto kTick = 10ms;
constexpr Seconds kTimeToStop = 5s;
// How long a rank whose group has failed may need to stop its device, or to raise in its callers.
constexpr Seconds kTimeToReact = 1500ms;
constexpr Seconds kPeerTimeout = 10s;
constexpr Seconds kTimeToSetAbortFlags = 100ms;

void sleep_until(const std::function<bool()>& done, Seconds limit) {
  for (Stopwatch waited; !done() && waited.elapsed() < limit;) {
    std::this_thread::sleep_for(kTick);
  }
}

// Dropping a group's calls may take the GIL, which a stuck caller can be holding.
void fail_in_background(const ContextPtr& context, const Failure& cause) {
  run_in_pool([context, cause] {
    dedicate_thread_to(context->device());
    context->group().fail(cause);
  });
}

std::string name_unfinished(DeviceContext& context) {
  const auto works = context.pending().contents();
  return works.empty() ? cat("a graph or a borrowed communicator of group \"",
                             context.group_info().name, "\"")
                       : works.front()->name(context.group_info());
}

// The timeout of a launched call knows no culprit, unless the job's monitor has seen a cycle.
void name_cycle(Failure& cause, Group& group) {
  if (cause.kind != Failure::Kind::Timeout ||
      cause.message.find("deadlock: ") != std::string::npos) {
    return;
  }
  if (const auto deadlock = group.possible_deadlock()) {
    cause = {cause.kind, deadlock->ranks, cat(cause.message, "\n", indent(deadlock->message, 2))};
  }
}

void abort_calls(const Contexts& contexts, const Failure& cause) {
  for (const auto& context : contexts) {
    fail_in_background(context, cause);
  }
  const auto all = [&](const auto& holds) {
    return [&, holds] { return std::ranges::all_of(contexts, holds); };
  };
  sleep_until(all([](const auto& one) { return one->group().others_are_absent(); }), kPeerTimeout);
  std::this_thread::sleep_for(kTimeToReact + (contexts[0]->keeps_gpu() ? 0s : kTimeToStop));
  for (const auto& context : contexts) {
    context->end_communicators(false);
  }
  std::this_thread::sleep_for(kTimeToSetAbortFlags);
  std::ranges::for_each(contexts, &DeviceContext::open_gates);
  sleep_until(all(&DeviceContext::communicators_have_ended), kPeerTimeout);
  for (const auto& context : contexts) {
    context->is_watched = false;
  }
}

void abort_in_background(const Contexts& contexts, const Failure& cause) {
  std::ranges::for_each(contexts, leak);
  run_in_pool([contexts, cause] {
    try {
      abort_calls(contexts, cause);
    } catch (const std::system_error& error) {
      log(Level::Error, error.what());
      _exit(1);  // nothing else could end the waits for those calls
    }
  });
}

}  // namespace

std::optional<Failure> DeviceWatchdog::stop_of(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  return devices_[device].stop;
}

void DeviceWatchdog::add(const ContextPtr& context) {
  std::call_once(poller_started_,
                 [&] { start_thread("ucc_safe:device", [this] { poll_devices(); }).detach(); });
  std::call_once(timer_started_,
                 [&] { start_thread("ucc_safe:timer", [this] { run_watchdog(); }).detach(); });
  std::unique_lock lock(mutex_);
  Device& device = devices_[context->device()];
  if (!device.device_assert) {
    lock.unlock();
    auto prepared = std::make_shared<const DeviceAssert>(context->device());
    lock.lock();
    device.device_assert = std::move(prepared);
  }
  if (device.stop) {
    throw Error(*device.stop);
  }
  context->is_watched = true;
  contexts_.push_back(context);
  added_.notify_all();
}

Contexts DeviceWatchdog::contexts() {
  const std::scoped_lock lock(mutex_);
  return contexts_;
}

Contexts DeviceWatchdog::await_contexts() {
  std::this_thread::sleep_for(kTick);
  std::unique_lock lock(mutex_);
  added_.wait(lock, [&] { return !contexts_.empty(); });
  return contexts_;
}

Contexts DeviceWatchdog::take(const std::function<bool(const DeviceContext&)>& matches) {
  const std::scoped_lock lock(mutex_);
  const auto taken =
      std::ranges::stable_partition(contexts_, [&](auto& one) { return !matches(*one); });
  Contexts contexts(taken.begin(), taken.end());
  contexts_.erase(taken.begin(), taken.end());
  return contexts;
}

void DeviceWatchdog::poll_devices() {
  while (true) {
    const Contexts contexts = await_contexts();
    const std::scoped_lock polling(polling_);
    for (const auto& context : contexts) {
      if (context->is_watched) {
        dedicate_thread_to(context->device());
        context->poll();
        context->pending().report_to(context->group());
      }
    }
    take([](const DeviceContext& one) { return !one.is_watched; });
  }
}

void DeviceWatchdog::run_watchdog() {
  while (true) {
    for (const auto& context : await_contexts()) {
      if (auto cause = context->pending().failure() ? std::nullopt : context->find_failure()) {
        name_cycle(*cause, context->group());
        try {
          handle(context, *cause);
        } catch (const std::system_error& error) {
          log(Level::Error, cat(cause->message, "\n  ", error.what()));
          context->is_watched = false;
          if (context->may_have_kernels()) {
            _exit(1);  // nothing else could end the waits for them
          }
        }
      }
    }
  }
}

void DeviceWatchdog::handle(const ContextPtr& context, const Failure& cause) {
  context->pending().fail(cause);
  if (!context->may_have_kernels()) {
    // After a loss, CPU messages between the other ranks may go on.
    if (cause.kind != Failure::Kind::Peer || context->keeps_gpu()) {
      fail_in_background(context, cause);
    }
    context->end_communicators(false);
    context->is_watched = false;
    return;
  }
  if (context->is_abandoned()) {
    log(Level::Warning, cat(name_unfinished(*context), " was never matched, and is aborted"));
    return abort_in_background({context}, cause);
  }
  // Fail all groups on the device, since corrupt results could pass from one to another.
  const c10::Device device = context->device();
  const Contexts contexts =
      take([&](const DeviceContext& one) { return one.device() == device && one.is_watched; });
  if (contexts.empty()) {
    return;  // it was closed meanwhile
  }
  for (const auto& one : contexts) {
    one->has_failed = true;
    one->pending().fail(cause);
  }
  const auto user_has_given_up = [](const auto& one) {
    return one->group().aborts() > 0 || !one->may_have_kernels();
  };
  const std::string message = cat(error_name(cause.kind), ": ", cause.message, "\n  ");
  if (context->keeps_gpu() ||
      (cause.kind == Failure::Kind::Aborted && std::ranges::all_of(contexts, user_has_given_up))) {
    log(Level::Warning, cat(message, name_unfinished(*context), " is aborted on ", device,
                            ", so its results and all that follows from them are undefined."));
    run_in_pool([cause] { python::raise_in_callers(cause); });
    return abort_in_background(contexts, cause);
  }
  const std::string consequence = cat(device, " is stopped, because ", name_unfinished(*context),
                                      " cannot finish there and would leave garbage.");
  const Failure stop{cause.kind, cause.ranks, cat(cause.message, "\n  ", consequence)};
  {
    const std::scoped_lock lock(mutex_);
    devices_[device].stop = stop;
  }
  log(Level::Error, message + consequence);
  std::vector<char> stacks(64 * kKiB);
  report(
      {error_name(stop.kind), stop.message, python::dump_stacks(stacks), stop.ranks, true, true});
  stop_device(contexts, cause);
}

// The communicators are not aborted, since that would send corrupt data to the peers.
void DeviceWatchdog::stop_device(const Contexts& contexts, const Failure& cause) {
  const c10::Device device = contexts[0]->device();
  const auto is_stopped = std::make_shared<std::atomic<bool>>(false);
  std::unique_lock lock(mutex_);
  const auto device_assert = devices_[device].device_assert;
  lock.unlock();
  run_in_pool([device, device_assert, is_stopped, cause] {
    dedicate_thread_to(device);
    device_assert->fire("ucc_safe: " + cause.message);
    sleep_until([&] { return *is_stopped = device_assert->has_taken_effect(); }, kTimeToStop);
  });
  for (const auto& context : contexts) {
    leak(context);
    fail_in_background(context, cause);
    context->is_watched = false;
  }
  run_in_pool([contexts, device, is_stopped] {
    const auto is_over = [&] {
      // A thread that is inside NCCL would never return.
      return *is_stopped && std::ranges::none_of(
                                contexts, [](auto& one) { return one->pending().is_launching(); });
    };
    sleep_until(is_over, kTimeToStop);
    if (!is_over()) {
      log(Level::Error, cat("ending the process, because it is still using ", device));
      _exit(1);
    }
  });
}

void DeviceWatchdog::interrupt_busy_groups() {
  for (const auto& context : contexts()) {
    if (!context->pending().empty()) {
      context->group().interrupt("");
    }
  }
}

void DeviceWatchdog::close_all(const CancelCheck& cancel_check) {
  Contexts open = contexts();
  std::ranges::reverse(open);
  for (const auto& context : open) {
    context->close(cancel_check);
  }
  const std::unique_lock idle(polling_, std::chrono::system_clock::now() + 1s);
}

}  // namespace ucc_safe

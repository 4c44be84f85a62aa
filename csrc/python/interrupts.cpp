// Ctrl-C while the main thread waits on a future, as in DDP's backward pass. torch's futures do not
// check for signals. So we wrap Python's SIGINT handler, and abort the busy groups if the main
// thread stays asleep while a KeyboardInterrupt is pending.
#include <semaphore.h>
#include <unistd.h>

#include "c10d/live_groups.h"
#include "python/internal.h"

namespace ucc_safe::python {
namespace {

constexpr auto kTimeForMainThread = 250ms;
constexpr auto kPollInterval = 10ms;

sem_t interrupts;
std::atomic<void (*)(int)> pythons_handler{nullptr};
std::atomic<bool> call_is_pending{false};
std::atomic<bool> main_thread_ran{false};

void on_interrupt(int number) {
  // Wait for the pending call to be queued, or the main thread could handle the signal without it.
  const int saved_errno = errno;
  call_is_pending = false;
  sem_post(&interrupts);
  wait_briefly(50ms, [] { return call_is_pending.load(); });
  errno = saved_errno;
  pythons_handler.load()(number);
}

int note_main_thread(void* /*unused*/) {
  main_thread_ran = true;
  return 0;
}

// Only Python's handler is wrapped. Any other native handler is left alone, since it may call ours.
bool should_wrap(const struct sigaction& action) {
  const auto handler = action.sa_handler;
  return (action.sa_flags & SA_SIGINFO) == 0 && handler != SIG_DFL && handler != SIG_IGN &&
         (pythons_handler == nullptr || pythons_handler == handler);
}

// signal.signal() replaces our handler, and CPython has no hook for that, so this is repeated on a
// timer. Holding the GIL keeps signal.signal() from running in between.
void wrap_handler() {
  if (!should_wrap(action_of(SIGINT))) {
    return;
  }
  const PyGILState_STATE gil = PyGILState_Ensure();
  if (struct sigaction action = action_of(SIGINT); should_wrap(action)) {
    pythons_handler = std::exchange(action.sa_handler, on_interrupt);
    sigaction(SIGINT, &action, nullptr);
  }
  PyGILState_Release(gil);
}

bool await_interrupt() {
  timespec deadline{};
  clock_gettime(CLOCK_REALTIME, &deadline);
  const auto nanoseconds = deadline.tv_nsec + std::chrono::nanoseconds(kTimeForMainThread).count();
  deadline = {deadline.tv_sec + nanoseconds / std::nano::den, nanoseconds % std::nano::den};
  return sem_timedwait(&interrupts, &deadline) == 0;
}

// A long computation is not stuck, but it may enter a wait before any Python code runs.
bool main_thread_is_stuck() {
  for (Stopwatch asleep; !main_thread_ran && !retired();) {
    std::this_thread::sleep_for(kPollInterval);
    if (process_state(getpid()) == 'R') {
      asleep = {};
    } else if (asleep.elapsed() > kTimeForMainThread) {
      return true;
    }
  }
  return false;
}

// Whether Ctrl-C raises KeyboardInterrupt, rather than calling a handler of the user's.
bool sigint_raises() {
  if (retired()) {
    return false;
  }
  const py::gil_scoped_acquire gil;
  const auto signal = py::module_::import("signal");
  return signal.attr("getsignal")(signal.attr("SIGINT")).is(signal.attr("default_int_handler"));
}

void await_interrupts() {
  for (bool interrupted = false; !retired(); interrupted = await_interrupt()) {
    if (!interrupted) {
      wrap_handler();
      continue;
    }
    main_thread_ran = false;
    Py_AddPendingCall(note_main_thread, nullptr);
    call_is_pending = true;
    // If it was only waiting for the GIL, it may have run by the time sigint_raises() returns.
    if (main_thread_is_stuck() && sigint_raises() && !main_thread_ran) {
      interrupt_busy_groups();
    }
  }
}

struct Watcher {
  std::once_flag started;
};

}  // namespace

void watch_for_interrupts() {
  std::call_once(per_process<Watcher>().started, [] {
    sem_init(&interrupts, 0, 0);
    wrap_handler();
    start_thread("ucc_safe:sigint", await_interrupts).detach();
  });
}

}  // namespace ucc_safe::python

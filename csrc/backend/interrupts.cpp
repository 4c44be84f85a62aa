#include "backend/interrupts.h"

#include <Python.h>
#include <poll.h>
#include <semaphore.h>

#include <csignal>

#include "backend/live_groups.h"
#include "backend/python.h"

namespace ucc_safe::python {
namespace {

constexpr auto kTimeForMainThread = 250ms;

sem_t interrupts;
std::atomic<void (*)(int)> pythons_handler{nullptr};
std::atomic<bool> call_is_pending{false};
std::atomic<bool> main_thread_ran{false};

void on_interrupt(int number) {
  // The pending call must be there first, or the main thread could handle the signal and miss it.
  const int pending_error = errno;
  call_is_pending = false;
  sem_post(&interrupts);
  for (int waited_ms = 0; !call_is_pending && waited_ms < 50; ++waited_ms) {
    poll(nullptr, 0, 1);
  }
  errno = pending_error;
  pythons_handler.load()(number);
}

int note_main_thread(void* /*unused*/) {
  main_thread_ran = true;
  return 0;
}

void watch() {
  while (sem_wait(&interrupts) == 0 && !retired()) {
    main_thread_ran = false;
    Py_AddPendingCall(note_main_thread, nullptr);
    call_is_pending = true;
    std::this_thread::sleep_for(kTimeForMainThread);
    if (!main_thread_ran) {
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
    start_thread("ucc_safe:sigint", watch).detach();
  });
  // signal.signal() replaces our handler, so it stays only beside the default one. Another native
  // handler may be chaining to ours, and is left alone.
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const bool is_plain = (action.sa_flags & SA_SIGINFO) == 0 && action.sa_handler != SIG_DFL &&
                        action.sa_handler != SIG_IGN;
  if (is_plain && (pythons_handler == nullptr || pythons_handler == action.sa_handler)) {
    pythons_handler = std::exchange(action.sa_handler, on_interrupt);
    sigaction(SIGINT, &action, nullptr);
  }
}

}  // namespace ucc_safe::python

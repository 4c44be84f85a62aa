#include "diagnostics/crash.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>

#include "common/call_log.h"
#include "common/log.h"
#include "common/program_hooks.h"
#include "diagnostics/report.h"
#include "membership/failure_detector.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kCallsShown = 8;

struct FatalSignal {
  int number;
  const char* name;
  struct sigaction previous{};
};

std::array<FatalSignal, 5> fatal_signals{{
    {SIGSEGV, "SIGSEGV (segmentation fault)"},
    {SIGBUS, "SIGBUS (bus error)"},
    {SIGFPE, "SIGFPE (arithmetic error)"},
    {SIGILL, "SIGILL (illegal instruction)"},
    {SIGABRT, "SIGABRT (aborted)"},
}};

std::atomic<bool> reporting_enabled{false};

std::atomic<CallLog*> call_log{nullptr};
std::atomic<pthread_t> reporting_thread{};
std::atomic<bool> report_done{false};

// Only the reporting thread touches these.
std::array<char, 24 * kKiB> stack_buffer;
CallLog::Snapshot calls;
FixedText<32 * kKiB> text;

// The crashed thread's traceback, or all tracebacks if that thread runs no Python.
std::string_view crashed_thread(std::string_view stacks) {
  const std::size_t start = stacks.find("Current thread");
  if (start == std::string_view::npos) {
    return stacks;
  }
  stacks.remove_prefix(start);
  return stacks.substr(0, stacks.find("\n\n"));
}

void report_crash(const FatalSignal& signal) {
  const auto name = describe_process();
  if (!reporting_enabled || name.view().empty()) {
    return;
  }
  if (pthread_t first{}; !reporting_thread.compare_exchange_strong(first, pthread_self())) {
    // Wait, so that this thread does not kill the process while another writes the report.
    wait_briefly(2s, [&] { return first == pthread_self() || report_done; });
    return;
  }
  const std::string_view stacks = program_hooks.dump_stacks(stack_buffer);

  text << signal.name << "\n" << crashed_thread(stacks);
  FailureDetector::publish_exit_reason_in_signal(text.view());
  report({"signal", signal.name, stacks, {}, true});

  text.clear();
  text << "[ucc_safe rank " << own_rank() << "] fatal: " << name.view() << " died of "
       << signal.name << "\n"
       << stacks << "Last calls:\n";
  call_log.load()->copy_to(calls);
  for (std::size_t i = calls.size - std::min(calls.size, kCallsShown); i < calls.size; ++i) {
    text << "  " << describe(calls.entries[i]).view() << "\n";
  }
  text << (calls.size == 0 ? "  none\n" : "");
  write_all(STDERR_FILENO, text.view());
  report_done = true;
}

void* current_handler(int number) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  return reinterpret_cast<void*>(action.sa_handler);
}

void call_handler(const struct sigaction& action, int number, siginfo_t* info, void* context) {
  if ((action.sa_flags & SA_SIGINFO) != 0) {
    action.sa_sigaction(number, info, context);
  } else {
    action.sa_handler(number);
  }
}

// The previous handler runs first, since it may use the signal on purpose, as a JVM does. A handler
// that wants the process to die uninstalls itself or raises the signal again (which stays pending
// until we return); in those cases we report.
void on_signal(int number, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const FatalSignal& signal = *std::ranges::find(fatal_signals, number, &FatalSignal::number);
  const auto previous = signal.previous.sa_handler;
  const bool from_other_process = info != nullptr && info->si_code <= 0 && info->si_pid != getpid();
  if (previous == SIG_DFL || (previous == SIG_IGN && !from_other_process)) {
    report_crash(signal);
    std::ignore = std::signal(number, SIG_DFL);
    std::ignore = raise(number);
  } else if (previous != SIG_IGN) {
    if (number == SIGABRT && !from_other_process) {
      report_crash(signal);  // abort() ends the process whatever its handler does
    }
    void* const installed = current_handler(number);
    if ((signal.previous.sa_flags & SA_RESETHAND) != 0) {
      std::ignore = std::signal(number, SIG_DFL);
    }
    call_handler(signal.previous, number, info, context);
    sigset_t pending;
    sigpending(&pending);
    if (sigismember(&pending, number) == 1 || current_handler(number) != installed) {
      report_crash(signal);
    }
  }
  errno = saved_errno;
}

// Reporting a stack overflow on this thread needs an alternate signal stack. faulthandler's is too
// small for the chained handlers.
void provide_signal_stack() {
  static std::array<char, 256 * kKiB> memory;
  stack_t stack{};
  if (sigaltstack(nullptr, &stack) == 0 &&
      ((stack.ss_flags & SS_DISABLE) != 0 || stack.ss_size < memory.size())) {
    stack = {memory.data(), 0, memory.size()};
    sigaltstack(&stack, nullptr);
  }
}

void install_handlers() {
  provide_signal_stack();
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  sigemptyset(&action.sa_mask);
  for (FatalSignal& signal : fatal_signals) {
    sigaction(signal.number, nullptr, &signal.previous);
    // Keep a previous handler's choice of stack.
    const bool no_previous =
        signal.previous.sa_handler == SIG_DFL || signal.previous.sa_handler == SIG_IGN;
    action.sa_flags = SA_SIGINFO | SA_RESTART |
                      (no_previous ? SA_ONSTACK : signal.previous.sa_flags & SA_ONSTACK);
    sigaction(signal.number, &action, nullptr);
  }
}

}  // namespace

void handle_crashes(bool enabled) {
  static std::once_flag installed;
  call_log = &CallLog::instance();
  reporting_enabled = enabled;
  if (enabled) {
    std::call_once(installed, install_handlers);
  }
}

}  // namespace ucc_safe

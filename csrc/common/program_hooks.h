// What the layers that know neither Python nor torch need from those that do.
#pragma once

#include <pthread.h>

#include <span>

#include "common/call_origin.h"

namespace ucc_safe {

struct ProgramHooks {
  // These two run on the thread that makes a call, and `locate` takes the GIL.
  void (*label)(CallOrigin&) = [](CallOrigin&) {};
  void (*locate)(CallOrigin&) = [](CallOrigin&) {};
  // What, apart from these threads, could still make a call: "has another thread". Else empty. It
  // waits for the GIL.
  std::string (*find_other_actor)(const std::vector<pthread_t>&) =
      [](const std::vector<pthread_t>&) { return std::string("cannot list its threads"); };
  // The Python stacks of all threads. The first waits briefly for the GIL, and the second is
  // async-signal-safe.
  std::string (*describe_stacks)() = [] { return std::string(); };
  std::string_view (*dump_stacks)(std::span<char> buffer) = [](std::span<char>) {
    return std::string_view();
  };
  // A CancelCheck. On the main thread it runs Python's signal handlers.
  void (*check_signals)() = [] {};
  // Starts the long-lived threads of those layers, unless they are running.
  void (*start_threads)() = [] {};
};

// Set once, before the first group.
inline constinit ProgramHooks program_hooks;

}  // namespace ucc_safe

// The Python stacks of all threads, even from a signal handler.
#pragma once

#include "common/clock.h"
#include "tensors/interpreter.h"

namespace ucc_safe::python {

// Runs `ask` with the GIL, on another thread. Returns nullopt if it raises or Python is exiting, or
// if the GIL or a thread cannot be had in time.
std::optional<std::string> try_with_gil(std::function<std::string()> ask, Seconds limit);

// The signals that faulthandler.register() has been given, and the memory file that it writes to.
struct StackPrinter {
  int all_threads = 0;
  int own_thread = 0;
  int fd = -1;
};

// `handler` is the C handler that faulthandler has installed for both. It is CPython's only public
// way to print stacks without the GIL and without allocating.
void set_stack_printer(void (*handler)(int), StackPrinter settings);

}  // namespace ucc_safe::python

// The Python stacks of all threads, even from a signal handler.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace ucc_safe::python {

// `handler` is the C handler that faulthandler.register() has installed for `signal`, and `fd` the
// memory file that it writes to. That handler is CPython's only public way to print stacks without
// the GIL and without allocating.
void set_stack_printer(void (*handler)(int), int signal, int fd);

// Async-signal-safe; in faulthandler's format.
std::string_view dump_stacks(std::span<char> buffer);

// For a rank that others wait for: shortened, with the main thread first. It waits a moment for the
// GIL.
std::string describe_stacks();

}  // namespace ucc_safe::python

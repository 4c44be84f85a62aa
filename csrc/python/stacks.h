// The Python stacks of all threads, even from a signal handler.
#pragma once

#include "tensors/interpreter.h"

namespace ucc_safe::python {

// `handler` is the C handler that faulthandler.register() has installed for `signal`, and `fd` the
// memory file that it writes to. That handler is CPython's only public way to print stacks without
// the GIL and without allocating.
void set_stack_printer(void (*handler)(int), int signal, int fd);

}  // namespace ucc_safe::python

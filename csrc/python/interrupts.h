// Ctrl-C while the main thread waits on a future, as in DDP's backward pass.
#pragma once

namespace ucc_safe::python {

// torch's futures do not check for signals. So this wraps Python's SIGINT handler, and aborts the
// busy groups if the main thread stays asleep while a KeyboardInterrupt is pending.
void watch_for_interrupts();

}  // namespace ucc_safe::python

// Ctrl-C while the main thread waits on a future, as in DDP's backward pass.
#pragma once

namespace ucc_safe::python {

// torch's futures do not look for signals. So this chains Python's handler of SIGINT, and if a
// KeyboardInterrupt is due and the main thread sleeps through it, aborts the groups that are busy.
void watch_for_interrupts();

}  // namespace ucc_safe::python

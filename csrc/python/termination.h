// torchrun sends SIGTERM within 0.1 s of a rank's death, before the survivors' calls have raised.
#pragma once

namespace ucc_safe::python {

// If a peer is lost, SIGTERM then ends this process only after it has had time to raise the error.
// Does nothing if the application handles or ignores SIGTERM.
void delay_sigterm_after_a_loss();

}  // namespace ucc_safe::python

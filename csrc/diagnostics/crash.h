// Reports fatal signals, then lets them kill the process.
#pragma once

namespace ucc_safe {

// Installs the handlers once per process; later calls only switch reporting on or off.
void handle_crashes(bool enabled);

}  // namespace ucc_safe

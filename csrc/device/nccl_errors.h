// Asks NCCL for a communicator's asynchronous error. From 2.16, torch does that only in the
// watchdog that we turn off.
#pragma once

#include <cstdint>

namespace ucc_safe {

// Throws EngineError if there is one. Does nothing if torch's NCCL exports no symbols.
void check_nccl_communicator(std::uintptr_t communicator);

}  // namespace ucc_safe

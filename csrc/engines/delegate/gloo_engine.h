// The last resort for CPU tensors: torch's own Gloo group moves the bytes.
#pragma once

#include "core/route.h"

namespace ucc_safe {

Offer make_gloo_engine(const EngineSetup& setup);

}  // namespace ucc_safe

// The engine for ranks that share memory.
#pragma once

#include "engines/factory.h"

namespace ucc_safe {

EngineResult make_shm_engine(const EngineSetup& setup);

}  // namespace ucc_safe

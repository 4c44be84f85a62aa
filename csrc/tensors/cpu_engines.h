// The list of CPU engines.
#pragma once

#include "engines/factory.h"

namespace ucc_safe {

// Whether UCC_SAFE_ENGINES names a CPU engine. If not, that engine carries only fingerprints.
bool names_cpu_engine(const Settings& settings);

// The CPU engines in UCC_SAFE_ENGINES, in its order, or all of them if it names none.
std::vector<EngineFactory> engine_factories(const Settings& settings);

}  // namespace ucc_safe

// The one place that knows all CPU engines.
#pragma once

#include "engines/factory.h"

namespace ucc_safe {

// If not, a group's CPU engine carries fingerprints and no tensors.
bool names_cpu_engine(const Settings& settings);

// What UCC_SAFE_ENGINES asks for, in its order; all of them if it names none.
std::vector<EngineFactory> engine_factories(const Settings& settings);

}  // namespace ucc_safe

// The one place that knows all CPU engines.
#pragma once

#include "core/route.h"

namespace ucc_safe {

// What UCC_SAFE_ENGINES asks for, in its order.
std::vector<Candidate> engine_candidates(const Settings& settings);

std::unique_ptr<Engine> make_engine_for_one();

}  // namespace ucc_safe

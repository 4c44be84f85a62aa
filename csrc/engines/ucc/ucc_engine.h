// The engine that moves bytes with UCC.
#pragma once

#include "core/route.h"

namespace ucc_safe {

// The two rungs of the ladder. The second applies only if it differs from the first on some member.
Offer make_ucc_engine(const EngineSetup& setup);
Offer make_ucc_engine_over_tcp(const EngineSetup& setup);

// The paths of libucs, libuct, libucp and libucc, in that order.
void locate_ucc(std::vector<std::string> paths);

// Versions, paths and UCX's list of transports and devices. Throws EngineError.
std::map<std::string, std::string> describe_ucc();

}  // namespace ucc_safe

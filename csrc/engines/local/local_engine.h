// The engine for a group of one rank.
#pragma once

#include "engines/engine.h"

namespace ucc_safe {

std::unique_ptr<Engine> make_local_engine();

}  // namespace ucc_safe

// The engine of a group of one, which has nobody to send to.
#pragma once

#include "engines/engine.h"

namespace ucc_safe {

std::unique_ptr<Engine> make_local_engine();

}  // namespace ucc_safe

// The test that an engine must pass before it carries a tensor.
#pragma once

#include "bootstrap/vote.h"
#include "engines/engine.h"

namespace ucc_safe {

// Sends known bytes to every rank of a node, or over a network to the ranks at a distance of 1, 2,
// 4 and so on, and one frame to the next rank over the channel. It checks the values, because
// connections are lazy and a transfer over a failed one may report success. Throws EngineError, or
// SetupTimeout after a few seconds.
void self_test(Engine& engine, const GroupInfo& group_info, const CancelCheck& cancel_check);

}  // namespace ucc_safe

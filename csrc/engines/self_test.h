// The test that an engine must pass before it carries a tensor.
#pragma once

#include "bootstrap/vote.h"
#include "engines/engine.h"

namespace ucc_safe {

// Moves known bytes between every pair of members, and round a ring of channels. Connections are
// made lazily, and one that cannot be made may even report success, so only values prove anything.
// Throws SelfTestTimeout after a few seconds, or EngineError.
void self_test(Engine& engine, const GroupInfo& group_info, const CancelCheck& cancel_check);

}  // namespace ucc_safe

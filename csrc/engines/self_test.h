// The test that an engine must pass before it carries a tensor.
#pragma once

#include "bootstrap/vote.h"
#include "engines/engine.h"

namespace ucc_safe {

// Sends known bytes between every pair of ranks, and one frame to the next rank over the channel.
// It checks the values, because connections are lazy and a transfer over a failed one may report
// success. Throws EngineError, or SelfTestTimeout after a few seconds.
void self_test(Engine& engine, const GroupInfo& group_info, const CancelCheck& cancel_check);

}  // namespace ucc_safe

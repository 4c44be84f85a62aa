// The record_function() scope in which a call is made, even when no profiler is running.
#pragma once

#include "common/call_origin.h"

namespace ucc_safe {

// Starts to follow the scopes of all threads. Call it once.
void follow_labels();
// Sets the label and the layer from this thread's innermost scope.
void read_label(CallOrigin& origin);

}  // namespace ucc_safe

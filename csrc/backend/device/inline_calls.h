// Calls that are enqueued at once on the caller's own stream, with no rank to ask first.
#pragma once

#include "backend/device/device_call.h"

namespace ucc_safe {

// A dense collective in a group of one: a copy.
TensorCallPtr make_local_call(Steps steps, std::shared_ptr<Lane> lane);

// While a graph is being captured. It goes straight to the delegate, unchecked, and is done() at
// once. With `batch`, a message is only added to that, for DeviceDelegate::exchange.
TensorCallPtr make_captured_call(Steps steps, int tag, std::shared_ptr<Lane> lane, Steps* batch);

}  // namespace ucc_safe

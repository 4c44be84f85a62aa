// Launches messages on their PairCommunicator.
#pragma once

#include "device/device_context.h"

namespace ucc_safe {

// Runs `job` on the pair's thread, with the pair's stream current. An error fails the group.
void post_to_pair(const std::shared_ptr<DeviceContext>& context, CallKind kind, int peer,
                  std::function<void(PairCommunicator&)> job);

// Call from such a job. Blocks until the peer has called it too.
void connect_pair(DeviceContext& context, PairCommunicator& pair, CallKind kind, int peer);

// Launches `flat` after the current stream's work, and adds it to the context's PendingQueue. The
// caller must hold the pair's launch_mutex. With a `ticket`, the kernel waits until that is opened.
void launch_on_pair(DeviceContext& context, PairCommunicator& pair, FlatCall flat,
                    const PendingWorkPtr& work, Gate::Ticket ticket = {});

}  // namespace ucc_safe
